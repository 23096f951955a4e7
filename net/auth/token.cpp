#include "net/auth/token.hpp"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "core/fail.hpp"
#include "core/file_descriptor.hpp"
#include "core/random.hpp"
#include "core/text.hpp"
#include "net/auth/token_text.hpp"

namespace shardwire::net {
namespace {

namespace fs = std::filesystem;

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return std::string(trim(value != nullptr ? value : ""));
}

std::string token_in_environment() {
  return clean_token(environment("SHARDWIRE_TOKEN"));
}

fs::path config_folder() {
  if (std::string folder = environment("XDG_CONFIG_HOME"); !folder.empty()) return folder;
  if (const fs::path home = environment("HOME"); !home.empty()) return home / ".config";
  passwd user{};
  passwd* found = nullptr;
  std::array<char, 4096> buffer{};
  ::getpwuid_r(::geteuid(), &user, buffer.data(), buffer.size(), &found);
  if (found == nullptr) invalid("there is no home folder for a token file; set SHARDWIRE_TOKEN");
  return fs::path(user.pw_dir) / ".config";
}

fs::path token_path() {
  return config_folder() / "shardwire" / "token";
}

/// Empty if the file cannot be read.
std::string token_in(const fs::path& path) {
  const std::ifstream file(path);
  if (!file && is_out_of_files()) fail_system("read the token file");
  std::stringstream content;
  content << file.rdbuf();
  return clean_token(content.str());
}

// Written aside and then linked, so that processes which start together all read one whole token.
void create_token_file(const fs::path& path) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  const std::string token = fmt::format("{:016x}{:016x}{:016x}{:016x}\n", random_id(), random_id(),
                                        random_id(), random_id());
  std::string draft = path.string() + ".XXXXXX";
  const FileDescriptor file(::mkostemp(draft.data(), O_CLOEXEC));
  const bool placed =
      file && ::write(file.get(), token.data(), token.size()) == std::ssize(token) &&
      ::fsync(file.get()) == 0 && (::link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const int number = errno;
  if (file) ::unlink(draft.c_str());
  if (!placed) {
    fail(ErrorCode::System, "cannot create the token file {}: {}; set SHARDWIRE_TOKEN instead",
         path.string(), errno_text(number));
  }
}

std::string read_token_file(const fs::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) {
    create_token_file(path);
  } else if ((status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    fail(ErrorCode::AuthFailed, "other users can open the token file; run: chmod 600 {}",
         path.string());
  }
  std::string token = token_in(path);
  if (token.empty()) {
    fail(ErrorCode::AuthFailed,
         "the token file {} is empty or unreadable; delete it, or set SHARDWIRE_TOKEN",
         path.string());
  }
  return token;
}

std::string advise_on_source(const std::string& token) {
  if (token == token_in_environment()) {
    return "this process used SHARDWIRE_TOKEN; give every process the same one";
  }
  try {
    if (const fs::path path = token_path(); token == token_in(path)) {
      return fmt::format(
          "this process used the file {}; copy one such file to every host, or give every process "
          "the same SHARDWIRE_TOKEN",
          path.string());
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // With no home folder, it came from no file.
  }
  return "this process was given its token as an argument, which overrides SHARDWIRE_TOKEN; give "
         "every process the same one";
}

}  // namespace

std::string resolve_token(const std::string& given) {
  if (!given.empty()) {
    std::string token = clean_token(given);
    if (token.empty())
      invalid("the token is blank; give one, or none for SHARDWIRE_TOKEN or the file");
    return token;
  }
  if (std::string token = token_in_environment(); !token.empty()) return token;
  return read_token_file(token_path());
}

std::string advise_on_token(const std::string& token) {
  const auto is_plain = [](char letter) { return letter >= ' ' && letter <= '~'; };
  if (std::ranges::all_of(token, is_plain)) return advise_on_source(token);
  return advise_on_source(token) +
         ". This one has bytes other than printable ASCII, and each counts: if it is meant as "
         "text, save it as one line of UTF-8 with no invisible characters";
}

}  // namespace shardwire::net
