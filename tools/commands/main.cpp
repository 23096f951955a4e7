#include "tools/commands/run.hpp"

int main(int argc, char** argv) {
  return shardwire::tools::run(argc, argv);
}
