// The only file that includes CLI11, which is slow to compile.
#include "tools/commands/command_line.hpp"

#include <algorithm>
#include <memory>
#include <set>

#include <CLI/CLI.hpp>

#include "core/fail.hpp"
#include "core/parsing.hpp"
#include "core/text.hpp"
#include "datapath/transports.hpp"
#include "registry/directory.hpp"
#include "tools/bench/cases.hpp"
#include "tools/checkpoint/packing.hpp"
#include "tools/cli/argument_values.hpp"
#include "tools/cli/console.hpp"
#include "tools/commands/commands.hpp"
#include "tools/latency/owner.hpp"
#include "tools/synthetic/volume.hpp"

namespace shardwire::tools {
namespace {

/// An option that `parse` turns into `value`. CLI11's own conversions would read 010 as octal.
template <class Value, class Parser>
CLI::Option* add(CLI::App& app, const std::string& name, const std::string& placeholder,
                 Value& value, Parser parse, const std::string& help) {
  const auto store = [&value, parse, name](const CLI::results_t& texts) {
    try {
      value = parse(texts.front());
    } catch (const Error& error) {
      throw in_context(name, error);
    }
    return true;
  };
  return app.add_option(name, CLI::callback_t(store), help)->type_name(placeholder);
}

void add_registry(CLI::App& app, std::string& registry) {
  const auto parse = [](std::string_view text) {
    registry::check_address(text);
    return std::string(text);
  };
  add(app, "--registry", "ADDR", registry, parse, "HOST:PORT, or etcd://HOST:PORT[,...]/PREFIX")
      ->required();
}

CLI::Option* add_rank(CLI::App& app, std::int64_t& rank, const std::string& layout_option) {
  return add(app, "--rank", "R", rank, parse_index,
             fmt::format("Which rank of {}, row-major (default 0)", layout_option));
}

void add_transport(CLI::App& app, TransportOptions& options) {
  add(app, "--transport", "T,...", options.transports, parse_transports,
      fmt::format("Use only these: {}", join(datapath::transport_names(), ", ")));
  add(app, "--devices", "D,...", options.devices, parse_devices,
      "RDMA devices, as NAME[:PORT[:GID_INDEX]] (default: every active port)");
}

void add_method(CLI::App& app, Method& method) {
  add(app, "--method", "M", method, parse_method, "auto (default), direct, span or pack");
}

void add_metrics(CLI::App& app, MetricsFileOptions& metrics) {
  CLI::Option* file =
      add(app, "--metrics", "FILE", metrics.path, parse_text, "Keep Prometheus text in this file");
  add(app, "--metrics-period", "SECONDS", metrics.period, parse_seconds,
      fmt::format("How often to replace it (default {:g})", metrics.period.count()))
      ->needs(file);
}

CLI::Option* add_shape(CLI::App& app, Reshard& reshard) {
  return add(app, "--shape", "AxB", reshard.shape, parse_shape, "Of each tensor, such as 2048x768");
}

/// CLI11 runs options in the order in which they were added, so add this after --shape.
CLI::Option* add_dtype(CLI::App& app, Reshard& reshard, const std::string& help) {
  const auto parse_type = [&reshard](std::string_view text) {
    const std::optional<DType> packed = parse_packed_values(text);
    if (!packed) return parse_dtype(text);
    reshard.cuts_values = true;
    if (!reshard.shape.empty()) reshard.shape = shape_in_elements(reshard.shape, *packed);
    return *packed;
  };
  return add(app, "--dtype", "TYPE", reshard.dtype, parse_type, help);
}

/// All but --tensors.
void add_reshard(CLI::App& app, Reshard& reshard) {
  CLI::Option* shape = add_shape(app, reshard);
  add_dtype(app, reshard, "Of each tensor (default bf16)")->needs(shape);
  shape->needs(add(app, "--from", "LAYOUT", reshard.from, layout::MeshLayout::parse,
                   "How the volumes hold them")
                   ->needs(shape));
  shape->needs(
      add(app, "--to", "LAYOUT", reshard.to, layout::MeshLayout::parse, "How the readers want them")
          ->needs(shape));
  add_rank(app, reshard.rank, "--to");
  add_method(app, reshard.method);
}

void describe(CLI::App& app, DemoCommand& command) {
  add_transport(app, command.transport);
}

void describe(CLI::App& app, RegistryCommand& command) {
  add(app, "--listen", "HOST:PORT", command.options.listen, parse_address,
      "Default: a free port on 127.0.0.1");
  add_metrics(app, command.metrics);
}

void describe(CLI::App& app, ServeCommand& command) {
  add(app, "CHECKPOINT", "PATH", command.checkpoint, parse_text,
      "A safetensors file, an index, or a model's folder")
      ->required();
  add(app, "--name", "NAME", command.name, parse_text, "Tensors become NAME/KEY")->required();
  add_registry(app, command.registry);
  add(app, "--layout", "LAYOUT", command.layout, layout::MeshLayout::parse,
      "How the volumes divide each tensor (default: this one holds all)");
  add_rank(app, command.rank, "--layout");
  add_transport(app, command.transport);
  add(app, "--listen", "HOST:PORT", command.listen, parse_address,
      "Default: a free port on the address that reaches the registry");
  add(app, "--run", "RUN", command.run, parse_text, "Only ranks of the same run combine");
  app.add_flag("--replace", command.replace, "Takes the name over from a run that is alive");
  add(app, "--version", "N", command.version, parse_version, "The version to publish (default 1)");
  add(app, "--timeout", "SECONDS", command.timeout, parse_seconds,
      "Wait this long for the registry to start");
  add_metrics(app, command.metrics);
}

void describe(CLI::App& app, GetCommand& command) {
  add(app, "NAME", "NAME[/KEY]", command.name, parse_text, "A model, or one key")->required();
  add_registry(app, command.registry);
  CLI::Option* slice = add(app, "--slice", "SLICE", command.slice, SliceExpression::parse,
                           "As in NumPy, such as '10:20,:'");
  CLI::Option* mesh = add(app, "--layout", "LAYOUT", command.layout, layout::MeshLayout::parse,
                          "Read what one rank of this layout holds")
                          ->excludes(slice);
  add_rank(app, command.rank, "--layout")->needs(mesh);
  add_transport(app, command.transport);
  add_method(app, command.method);
  add(app, "--timeout", "SECONDS", command.timeout, parse_seconds,
      "Wait for NAME to become readable, and finish within this time");
  app.add_flag_callback(
      "--verify", [&command] { command.verify = true; }, "Compare with the owners' digests");
  add(app, "-o,--output", "FILE", command.output, parse_output, "The safetensors file to write")
      ->required();
}

void describe(CLI::App& app, ListCommand& command) {
  app.add_option("PREFIX", command.prefix, "Only what concerns keys that start with this");
  add_registry(app, command.registry);
  add(app, "--show", "SECTION,...", command.sections, parse_sections,
      "These in full: models, missing, readers, volumes, keys or all");
}

void describe(CLI::App& app, PlanCommand& command) {
  CLI::Option* model = add(app, "--model", "PATH", command.model, parse_text,
                           "A config.json, a safetensors file or index, or a model's folder");
  CLI::Option* shape = add_shape(app, command.reshard)->excludes(model);
  add(app, "--tensors", "N", command.reshard.tensors, parse_count, "How many (default 1)")
      ->needs(shape);
  CLI::Option* dtype =
      add_dtype(app, command.reshard, "Of each tensor (default: the model's, or bf16)");
  add(app, "--from", "LAYOUT", command.from, job::parse_layout,
      "The trainers. With --model, also degrees such as fsdp=64,ep=8")
      ->required();
  add(app, "--to", "LAYOUT", command.to, job::parse_layout,
      "The workers. With --model, also degrees such as tp=8,dp=16")
      ->required();
  CLI::Option* rank = add_rank(app, command.reshard.rank, "--to");
  add_method(app, command.reshard.method);
  add(app, "--transport", "T", command.transport, parse_transport,
      fmt::format("One of {} (default local, or verbs with --model)",
                  join(datapath::transport_names(), ", ")));

  job::Network& network = command.network;
  for (CLI::Option* option :
       {app.add_flag_callback(
            "--stacked-experts", [&command] { command.stacked_experts = true; },
            "A layer's experts are two tensors, as Transformers 5 has them in memory"),
        add(app, "--gpus-per-host", "N", network.gpus_per_host, parse_count,
            "One for each rank (default 8)"),
        add(app, "--nics-per-host", "N", network.nics_per_host, parse_count,
            "Default: one for each GPU"),
        add(app, "--nic-rate", "RATE", network.bytes_per_second, job::parse_nic_rate,
            "Each NIC's line rate (default 400Gb/s)"),
        add(app, "--request-rate", "RATE", network.requests_per_second, job::parse_request_rate,
            "Each NIC's requests a second (default 2.5M)"),
        add(app, "--show", "WHAT", command.show, parse_plan_view,
            "nics, a row for each; or tensors, with what --rank reads of them")}) {
    option->needs(model);
  }
  app.parse_complete_callback([&command, model, shape, dtype, rank] {
    if (model->empty() && shape->empty()) invalid("--model or --shape is required");
    if (model->empty()) return;
    if (!dtype->empty()) command.model_dtype = command.reshard.dtype;
    if (!rank->empty() && command.show != PlanView::Tensors) {
      invalid("--model plans all ranks, so --rank needs --show tensors");
    }
  });
}

void describe(CLI::App& app, bench::BenchCommand& command) {
  add(app, "--case", "NAME,...", command.cases, bench::parse_cases,
      fmt::format("{} or all (default: the first two)", bench::known_cases()));
  add(app, "--sizes", "SIZES", command.sizes, bench::parse_sizes,
      "Contiguous reads of these sizes, such as 4K:256M or 64K,1M");
  add(app, "--runs", "SIZES", command.runs, bench::parse_sizes,
      "Reshards with runs of these lengths, such as 64:64K");
  add_reshard(app, command.reshard);
  add(app, "--tensors", "N", command.tensors, parse_count,
      "How many (default: 1 with --shape and --sizes, else past the caches)");
  add_transport(app, command.transport);
  add(app, "--volume-devices", "D,...", command.volume_devices, parse_devices,
      "The volumes' devices, if not those of --devices");
  add(app, "--memory", "KIND", command.memory, parse_memory,
      "Where the shards lie: volume (default), caller or cuda");
  add(app, "--gpu", "N", command.gpu, parse_index, "The GPU for --memory cuda (default 0)");
  add(app, "--volume-gpu", "N", command.volume_gpu, parse_index,
      "The volumes' GPU, if not that of --gpu");
  add(app, "--readers", "N", command.readers, parse_count,
      "Readers that pull at once, from --rank on (default 1)");
  add(app, "--iterations", "N", command.iterations, parse_count,
      "Timed pulls, after a warm-up (default 10, and more for small --sizes)");
  app.add_flag_callback(
      "--no-ceiling", [&command] { command.ceilings = false; }, "Do not time the plain ways");
  CLI::Option* connect = add(app, "--connect", "HOST:PORT", command.connect, parse_address,
                             "Read from the host that listens there");
  app.add_flag_callback(
         "--updates", [&command] { command.updates = true; },
         "Time snapshots, deltas, staging and FP8 over training steps")
      ->excludes(connect);
  app.add_flag_callback(
      "--latency", [&command] { command.latency = true; },
      "Time single posts of an Endpoint's queue");
  add(app, "--timeout", "SECONDS", command.timeout, parse_seconds,
      "Wait this long for the listener to start")
      ->needs(connect);
  app.add_flag_callback("--csv", [&command] { command.csv = true; }, "Print a line of CSV a case");
  add(app, "--listen", "HOST:PORT", command.listen, parse_address,
      "Hold the volumes for another host's --connect");
  app.parse_complete_callback([&app, &command] {
    const std::set<std::string> for_listen = {"--listen", "--transport", "--devices", "--json"};
    const std::set<std::string> for_latency = {
        "--latency", "--transport",  "--devices",        "--json",      "--csv",
        "--sizes",   "--iterations", "--volume-devices", "--no-ceiling"};
    for (const CLI::Option* given : app.parse_order()) {
      const std::string name = given->get_name();
      if (!command.listen.empty() && !for_listen.contains(name)) {
        invalid("--listen excludes {}, which is for the host that connects", name);
      }
      if (command.latency && !for_latency.contains(name)) invalid("--latency excludes {}", name);
    }
  });
}

void describe(CLI::App& app, DoctorCommand& command) {
  add_transport(app, command.transport);
  app.add_flag_callback(
      "--self-test", [&command] { command.self_test = true; },
      "Also verify reads between processes over every device, GPU and method");
}

void check_rank(std::int64_t rank, const layout::MeshLayout& mesh) {
  if (rank >= mesh.world_size()) {
    invalid("--rank: the layout {} has ranks 0 to {}, not {}", to_string(mesh),
            mesh.world_size() - 1, rank);
  }
}

/// A model's tensors differ in their dims, but with one shape such a placement is a mistake.
void check_dims(std::string_view option, const layout::MeshLayout& mesh, const Shape& shape) {
  if (mesh.slice(0, shape.size()).placements != mesh.placements) {
    invalid("{}: the layout {} names a dim that the shape {} lacks", option, to_string(mesh),
            format_shape(shape));
  }
}

void check_reshard(const Reshard& reshard) {
  check_dims("--from", reshard.from, reshard.shape);
  check_dims("--to", reshard.to, reshard.shape);
  check_rank(reshard.rank, reshard.to);
  if (!reshard.cuts_values) return;
  for (const layout::MeshLayout* mesh : {&reshard.from, &reshard.to}) {
    for (std::int64_t rank = 0; rank < mesh->world_size(); ++rank) {
      check_cuts(*mesh, rank, reshard.shape, reshard.dtype);
    }
  }
}

/// What no single option can check.
template <class Command>
void check(const Command& command) {
  if constexpr (requires { command.layout; }) {
    if (const std::optional<layout::MeshLayout> mesh = command.layout) {
      check_rank(command.rank, *mesh);
    }
  }
}

void check(const PlanCommand& command) {
  if (command.model.empty()) {
    check_reshard(command.equal_tensors());
    return;
  }
  constexpr std::int64_t kMostRanks = 16'384;
  const std::int64_t workers = job::world_size(command.to);
  if (std::max(job::world_size(command.from), workers) > kMostRanks) {
    invalid("--from and --to may each have at most {} ranks", kMostRanks);
  }
  if (command.reshard.rank >= workers) {
    invalid("--rank: the layout {} has ranks 0 to {}, not {}", job::describe(command.to),
            workers - 1, command.reshard.rank);
  }
  if (command.model_dtype && shape_in_values({1}, *command.model_dtype) != Shape{1}) {
    invalid("--dtype: a config does not say how a model is packed; name its safetensors files");
  }
  if (command.transport == "local") invalid("--transport: --model plans NICs, and local uses none");
  if (command.network.nics() > command.network.gpus_per_host) {
    invalid(
        "--nics-per-host: at most one for each GPU; count a GPU's NICs as one, at their rates "
        "together");
  }
}

void check(const bench::BenchCommand& command) {
  constexpr std::int64_t kMostReaders = 256;
  if (command.readers > kMostReaders) invalid("--readers: at most {} can run", kMostReaders);
  if (command.json && command.csv) invalid("--json excludes --csv");
  if (command.memory != SourceMemory::Cuda && (command.gpu != 0 || command.volume_gpu)) {
    invalid("--gpu and --volume-gpu need --memory cuda");
  }
  if (command.updates &&
      (command.readers > 1 || command.volume_gpu || !command.volume_devices.empty())) {
    invalid("--updates excludes --readers, --volume-gpu and --volume-devices");
  }
  for (const bench::Case& chosen : bench::choose_cases(command)) {
    check_reshard(chosen.reshard);
    if (command.updates &&
        (chosen.reshard.dtype != DType::BFloat16 || chosen.reshard.shape.size() < 2)) {
      invalid("--updates needs bfloat16 tensors of 2 dims or more");
    }
  }
}

template <class Command>
void add_command(CLI::App& parent, const std::string& name, const std::string& summary,
                 Action& chosen) {
  const auto command = std::make_shared<Command>();
  CLI::App& app = *parent.add_subcommand(name, summary);
  describe(app, *command);
  app.add_flag_callback(
      "--json", [command] { command->json = true; }, "Print one JSON object a line");
  app.callback([command, &chosen] {
    check(*command);
    chosen = [command] { execute(*command); };
  });
}

}  // namespace

Action parse_command_line(int argc, const char* const* argv) {
  CLI::App app("Moves slices of sharded tensors between processes.", "shardwire");
  app.footer(
      "A LAYOUT is MESH:PLACEMENTS, as in '4:S(0)' or '2x2:SS(0,2),S(0)'.\n"
      "A HOST is a name or an address, with IPv6 in brackets: '[::1]:7400'.\n"
      "Peers share a token: SHARDWIRE_TOKEN, or else ~/.config/shardwire/token.");
  app.get_formatter()->column_width(32);
  app.set_version_flag("--version", "shardwire " SHARDWIRE_VERSION, "Print the version and exit");
  app.require_subcommand(0, 1);

  Action chosen;
  add_command<DemoCommand>(app, "demo", "Reshard a small model between processes", chosen);
  add_command<RegistryCommand>(app, "registry", "Run the directory of who holds what", chosen);
  add_command<ServeCommand>(app, "serve", "Hold one rank's shard of a checkpoint", chosen);
  add_command<GetCommand>(app, "get", "Read slices into a safetensors file", chosen);
  add_command<ListCommand>(app, "ls", "List models, readers, volumes and keys", chosen);
  add_command<PlanCommand>(app, "plan", "Work out a reshard's or a job's traffic", chosen);
  add_command<bench::BenchCommand>(app, "bench", "Time reads against the machine's ceiling",
                                   chosen);
  add_command<DoctorCommand>(app, "doctor", "Try each transport, and say what to fix", chosen);
  app.add_subcommand(latency::kOwnerCommand)->group("")->callback([&chosen] {
    chosen = latency::run_owner;
  });
  app.add_subcommand(kSyntheticVolumeCommand)->group("")->callback([&chosen] {
    chosen = run_synthetic_volume;
  });

  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForVersion& request) {
    return [text = fmt::format("{}\n", request.what())] { print(text); };
  } catch (const CLI::CallForHelp&) {
    return [text = app.help()] { print(text); };
  } catch (const CLI::ParseError& error) {
    invalid("{}", error.what());
  }
  if (!chosen) invalid("a command is required, such as `shardwire demo`");
  return chosen;
}

std::string parse_transport(std::string_view text) {
  return std::string(datapath::transport_named(lowercase(trim(text))).name);
}

std::vector<std::string> parse_transports(std::string_view text) {
  std::vector<std::string> names = parse_list(text);
  for (std::string& name : names) name = parse_transport(name);
  return names;
}

}  // namespace shardwire::tools
