// `plan` at the scale of real jobs. tests/python/test_plan.py holds its models to transformers'.
#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "core/limits.hpp"
#include "core/tensor/tensor.hpp"
#include "layout/copies.hpp"
#include "layout/planning/planner.hpp"
#include "tests/tools/command_assertions.hpp"
#include "tests/tools/files.hpp"
#include "tools/commands/plan_command.hpp"
#include "tools/job/job_plan.hpp"

namespace shardwire::test {
namespace {

namespace job = tools::job;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

constexpr const char* kQwen = SHARDWIRE_TEST_MODELS "/qwen3-235b-a22b.json";
constexpr const char* kKimi = SHARDWIRE_TEST_MODELS "/kimi-k2.json";

/// 4 layers of 8 experts. Later fields replace earlier ones.
std::string small_config(const std::string& more = "") {
  return R"({"model_type": "qwen3_moe", "dtype": "bfloat16", "vocab_size": 100, "hidden_size": 64,
             "num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2,
             "num_experts": 8, "moe_intermediate_size": 32)" +
         (more.empty() ? "" : ", " + more) + "}";
}

CommandResult plan_job(const std::string& model, const std::string& from, const std::string& to,
                       const Arguments& more = {}) {
  return run_command(Arguments{"plan", "--model", model, "--from", from, "--to", to} + more);
}

Fields job_record(const std::string& model, const std::string& from, const std::string& to,
                  const Arguments& more = {}) {
  return plan_job(model, from, to, more + Arguments{"--json"}).records().back();
}

void expect_lean(const tools::Reshard& reshard, const std::string& transport) {
  SCOPED_TRACE(to_string(reshard) + " over " + transport);
  const Report report = tools::plan_reshard(reshard, transport);
  ASSERT_GT(report.useful_bytes, 0);
  EXPECT_LE(static_cast<double>(report.wire_bytes),
            1.05 * static_cast<double>(report.useful_bytes));
  const auto crumbled = std::ranges::find_if(report.sources, [](const Traffic& source) {
    return source.operations > std::max<std::uint64_t>(source.useful_bytes / (32 * kKiB), 1);
  });
  EXPECT_TRUE(crumbled == report.sources.end())
      << crumbled->useful_bytes << " bytes in " << crumbled->operations << " requests";
}

TEST(Plan, ManyTrainersSendNoSpareBytesAndNoTinyReads) {
  for (const Shape& shape : {Shape{2048, 768}, {768, 2048}, {8192, 8192}, {3001, 1001}}) {
    for (const int trainers : {2, 3, 8, 16, 32, 64, 100, 256, 1024}) {
      for (const char* to : {"4:S(0)", "8:S(0)", "16:S(0)", "4:S(1)", "8:S(1)", "16:S(1)"}) {
        tools::Reshard reshard{.shape = shape,
                               .tensors = 64,
                               .from = layout::MeshLayout::parse(fmt::format("{}:S(0)", trainers)),
                               .to = layout::MeshLayout::parse(to),
                               .rank = 1};
        expect_lean(reshard, "verbs");
        expect_lean(reshard, "tcp");
        reshard.tensors = 1000;
        reshard.rank = reshard.to.world_size() - 1;
        expect_lean(reshard, "verbs");
      }
    }
  }
}

TEST(Plan, SpreadsEqualTensorsOverReplicas) {
  const Report report = tools::plan_reshard({.shape = {8, 8},
                                             .tensors = 11,
                                             .from = layout::MeshLayout::parse("3x2:R,S(0)"),
                                             .to = layout::MeshLayout::parse("1:R")},
                                            "verbs");
  std::vector<std::uint64_t> halves;
  halves.reserve(report.sources.size());
  for (const Traffic& source : report.sources) halves.push_back(source.useful_bytes / 64);
  EXPECT_THAT(halves, ::testing::UnorderedElementsAre(3, 3, 4, 4, 4, 4));
}

TEST(PlanJob, Qwen3At512RanksIsNearLineRate) {
  for (const char* from : {"fsdp=512", "fsdp=512,ep=64"}) {
    const Fields plan = job_record(kQwen, from, "tp=8,dp=16", {"--nic-rate", "400Gb/s"});
    EXPECT_EQ(plan.at("tensors"), "36945");
    EXPECT_EQ(std::stoll(plan.at("whole_bytes")), 2 * 235'093'634'560);
    EXPECT_LE(std::stod(plan.at("modelled_ratio")), 1.15) << from;
  }
}

TEST(PlanJob, KimiK2At1024RanksIsNearLineRate) {
  const Fields plain = job_record(kKimi, "fsdp=1024", "tp=8,dp=128", {"--dtype", "bf16"});
  // All are of 2 bytes but the routers' biases, which have 4.
  EXPECT_EQ(std::stoll(plain.at("whole_bytes")), 2 * (1'026'408'232'448 + (60 * 384)));
  EXPECT_LE(std::stod(plain.at("modelled_ratio")), 1.15);
  const Fields fp8 = job_record(kKimi, "fsdp=1024,ep=64", "tp=8,dp=16");
  EXPECT_LE(std::stod(fp8.at("modelled_ratio")), 1.15);
}

struct SmallJob {
  tools::Model model = job::parse_tensors(small_config(), {});
  job::Architecture architecture = job::parse_architecture(small_config());

  [[nodiscard]] job::Sharding sharding(const std::string& text) const {
    return job::Sharding(job::parse_layout(text), architecture);
  }
  /// What the rank holds of a tensor of the model or of its stacked form.
  [[nodiscard]] std::string held(const std::string& text, std::int64_t rank,
                                 const std::string& name) const {
    tools::Model both = job::stack_experts(model);
    both.insert(both.end(), model.begin(), model.end());
    const tools::TensorSpec& tensor = *std::ranges::find(both, name, &tools::TensorSpec::name);
    const job::Sharding side = sharding(text);
    const auto selection = side.held_by(rank, side.rule_for(tensor), tensor);
    return selection ? to_string(*selection) : "nothing";
  }
};

TEST(PlanJob, RanksHoldWhatTrainersDo) {
  const SmallJob small;
  const std::string layer = "model.layers.2.";
  const std::string expert = layer + "mlp.experts.5.down_proj.weight";
  const std::string stack = layer + "mlp.experts.gate_up_proj";
  // FSDP divides the rows of what tensor parallelism leaves.
  EXPECT_EQ(small.held("fsdp=4,tp=2", 3, layer + "self_attn.q_proj.weight"), "[40:48, 0:64]");
  EXPECT_EQ(small.held("fsdp=4,tp=2", 3, layer + "self_attn.o_proj.weight"), "[16:32, 32:64]");
  EXPECT_EQ(small.held("hsdp=2x4", 5, "model.norm.weight"), "[16:32]");
  EXPECT_EQ(small.held("tp=8", 5, layer + "self_attn.k_proj.weight"), "[8:16, 0:64]");

  EXPECT_EQ(small.held("fsdp=8,ep=4", 6, expert), "[32:64, 0:32]");
  EXPECT_EQ(small.held("fsdp=8,ep=4", 5, expert), "nothing");
  EXPECT_EQ(small.held("dp=4,tp=2,ep=4", 6, expert), "[0:64, 0:32]");
  EXPECT_EQ(small.held("dp=4,tp=2,ep=4,etp=2", 5, expert), "[0:64, 16:32]");
  EXPECT_EQ(small.held("fsdp=8,ep=4", 6, stack), "[5:6, 0:64, 0:64]");
  EXPECT_EQ(small.held("fsdp=16,ep=4", 6, stack), "[4:6, 16:32, 0:64]");
  EXPECT_EQ(small.held("tp=2", 1, stack), "[0:8, 16:32+48:64, 0:64]");

  EXPECT_EQ(small.held("pp=2,tp=2", 1, expert), "nothing");
  EXPECT_EQ(small.held("pp=2,tp=2", 3, expert), "[0:64, 16:32]");
  EXPECT_EQ(small.held("pp=2", 0, "lm_head.weight"), "nothing");
  EXPECT_EQ(small.held("pp=2", 1, "model.embed_tokens.weight"), "nothing");
  SmallJob tied;
  tied.architecture.tied = true;
  EXPECT_EQ(tied.held("pp=2", 1, "model.embed_tokens.weight"), "[0:100, 0:64]");
}

/// Each trainer's bytes when every worker plans every tensor, as real ones do.
std::vector<double> bytes_tensor_by_tensor(const tools::Model& model, const job::Sharding& from,
                                           const job::Sharding& to) {
  std::vector<double> sent(from.world_size());
  std::vector<layout::Planner> planners;
  planners.reserve(to.world_size());
  for (std::int64_t worker = 0; worker < to.world_size(); ++worker) planners.emplace_back(worker);
  for (const tools::TensorSpec& tensor : model) {
    const auto shards_of = [&](const job::Sharding& side) {
      std::map<std::size_t, layout::Shard> shards;
      for (std::int64_t rank = 0; rank < side.world_size(); ++rank) {
        const auto held = side.held_by(rank, side.rule_for(tensor), tensor);
        if (held) shards[rank] = {*held, 0, dense_strides(layout::local_shape(*held), 2)};
      }
      return shards;
    };
    const auto held = shards_of(from);
    std::vector<layout::Source> sources;
    sources.reserve(held.size());
    for (const auto& [rank, shard] : held) sources.push_back({&shard, rank});
    for (const auto& [worker, wanted] : shards_of(to)) {
      for (const auto& planned : planners[worker].plan(tensor.shape, 2, wanted, sources)) {
        sent[sources[planned.source].owner] +=
            static_cast<double>(layout::total_bytes(planned.copy));
      }
    }
  }
  return sent;
}

TEST(PlanJob, GroupsOfTensorsLoadTrainersAsSingleTensorsDo) {
  const SmallJob small;
  struct Case {
    const char* from;
    const char* to;
    double tolerance;  ///< Among replicas, the seeds decide.
  };
  for (const auto& [from, to, tolerance] : {Case{"fsdp=7", "tp=4,dp=2", 0},
                                            {"pp=2,fsdp=4,ep=2", "pp=3,tp=2,ep=2", 0},
                                            {"3:S(1)", "2x2:R,S(0)", 0},
                                            {"hsdp=3x2", "tp=2,dp=48", 0.05},
                                            {"dp=4,tp=2,ep=4", "dp=96,ep=4", 0.15}}) {
    for (const tools::Model& model : {small.model, job::stack_experts(small.model)}) {
      job::JobPlan plan(small.sharding(from), small.sharding(to), "verbs", Method::Auto);
      for (const tools::TensorSpec& tensor : model) plan.add(tensor);
      const auto sent = bytes_tensor_by_tensor(model, small.sharding(from), small.sharding(to));
      const job::JobTraffic traffic = plan.read_by_all();
      double unread = 0;
      for (std::size_t rank = 0; rank < sent.size(); ++rank) {
        EXPECT_NEAR(traffic.trainers[rank].useful_bytes, sent[rank], tolerance * sent[rank])
            << from << ", rank " << rank;
        unread += sent[rank];
      }
      for (const Traffic& worker : traffic.workers)
        unread -= static_cast<double>(worker.useful_bytes);
      EXPECT_EQ(unread, 0) << from;
    }
  }
}

TEST(PlanJob, TheTimeIsThatOfTheBusiestNic) {
  const ScratchFolder folder;
  const std::string file = folder / "model.safetensors";
  write_file(file, encode_safetensors({{"w", random_tensor("F32", 4, {100, 250})}}));
  const Arguments flags = {"--gpus-per-host", "4", "--nics-per-host", "2", "--method", "direct"};
  const auto nics = [&](const Arguments& rates) {
    return plan_job(file, "fsdp=5", "2:S(1)", flags + rates + Arguments{"--json"}).records();
  };

  const std::vector<Fields> records = nics({"--nic-rate", "8Mb/s"});
  std::vector<std::string> loads;
  for (const Fields& nic : records) {
    if (nic.at("type") != "nic") continue;
    loads.push_back(fmt::format("{} {}.{} {} {} {}", nic.at("side"), nic.at("host"), nic.at("nic"),
                                nic.at("wire_bytes"), nic.at("operations"),
                                std::stod(nic.at("modelled_seconds"))));
  }
  EXPECT_THAT(loads,
              ::testing::ElementsAre("trainer 0.0 40000 80 0.04", "trainer 0.1 40000 80 0.04",
                                     "trainer 1.0 20000 40 0.02", "worker 0.0 100000 200 0.1"));
  EXPECT_EQ(records.back().at("limit"), "bytes");
  EXPECT_EQ(records.back().at("modelled_ratio"), "1");

  const Fields slow = nics({"--nic-rate", "1MB/s", "--request-rate", "0.5k"}).back();
  EXPECT_EQ(slow.at("limit"), "requests");
  EXPECT_DOUBLE_EQ(std::stod(slow.at("modelled_seconds")), 0.4);
  EXPECT_EQ(slow.at("modelled_ratio"), "4");

  const std::string text = plan_job(file, "fsdp=5", "2:S(1)", flags).out;
  EXPECT_THAT(text, ContainsRegex("trainer +host 0 NIC 0 and 1 alike .* 80 "));
  EXPECT_THAT(text, HasSubstr("busiest: worker host 0 NIC 0, limited by requests\nmodelled time"));
  EXPECT_THAT(plan_job(file, "fsdp=5", "2:S(1)", flags + Arguments{"--show", "nics"}).out,
              HasSubstr("host 0 NIC 1"));
}

TEST(PlanJob, RatesAreSpelledInManyWays) {
  for (const char* text : {"400Gb/s", "400G", "400 Gbps", "400gbit/s", "50GB/s", "0.4Tb/s"}) {
    EXPECT_DOUBLE_EQ(job::parse_nic_rate(text), 50e9) << text;
  }
  for (const char* text : {"2.5M", "2500000", "2500k/s", "2.5e6"}) {
    EXPECT_DOUBLE_EQ(job::parse_request_rate(text), 2.5e6) << text;
  }
}

TEST(PlanJob, AnIndexTakesItsShapesFromItsFilesOrElseFromTheConfig) {
  const ScratchFolder folder;
  const std::string index = folder / "model.safetensors.index.json";
  write_file(index, R"({"weight_map": {"w": "a.safetensors"}})");
  EXPECT_TRUE(exits_with(1, {"no shapes", "a.safetensors", "config.json"},
                         plan_job(index, "fsdp=2", "dp=1")));

  write_file(folder / "config.json", "\xef\xbb\xbf" + small_config() + "\r\n");
  for (const std::string& path : {index, folder.path()}) {
    const CommandResult result = plan_job(path, "fsdp=2", "tp=2");
    EXPECT_THAT(result.out, ::testing::StartsWith("135 tensors"));
    EXPECT_THAT(result.err, HasSubstr("leaves out 1 tensor"));
  }

  FileTensors stored = awkward_model();
  stored["w"] = random_tensor("F16", 2, {3});
  write_file(folder / "a.safetensors", encode_safetensors(stored));
  const Fields plan = job_record(index, "fsdp=3", "tp=2");
  EXPECT_EQ(std::stoul(plan.at("tensors")), stored.size());
  EXPECT_EQ(std::stoi(plan.at("useful_bytes")), 2 * std::stoi(plan.at("whole_bytes")));
  EXPECT_TRUE(exits_with(1, {"--dtype"}, plan_job(index, "fsdp=2", "dp=1", {"--dtype", "bf16"})));

  std::filesystem::remove(folder / "config.json");
  EXPECT_EQ(plan_job(index, "fsdp=2", "dp=2").status, 0);
  EXPECT_TRUE(exits_with(1, {"config.json"}, plan_job(index, "fsdp=2", "tp=2")));
}

TEST(PlanJob, Fp8HasAScaleForEachBlock) {
  const tools::Model model = job::parse_tensors(
      small_config(R"("quantization_config": {"quant_method": "fp8", "weight_block_size": [48, 16],
                      "modules_to_not_convert": ["o_proj", "model.layers.1"]})"),
      {});
  const std::vector<tools::TensorSpec> some = {
      {"model.layers.0.self_attn.q_proj.weight", DType::Float8E4M3, {64, 64}},
      {"model.layers.0.self_attn.q_proj.weight_scale_inv", DType::Float32, {2, 4}},
      {"model.layers.0.self_attn.o_proj.weight", DType::BFloat16, {64, 64}},
      {"model.layers.0.mlp.gate.weight", DType::BFloat16, {8, 64}},
      {"model.layers.1.self_attn.q_proj.weight", DType::BFloat16, {64, 64}},
      {"lm_head.weight", DType::BFloat16, {100, 64}}};
  for (const tools::TensorSpec& tensor : some) {
    EXPECT_EQ(std::ranges::count(model, tensor), 1) << tensor.name;
  }
}

TEST(PlanJob, RefusesAModelThatItWouldHaveToGuess) {
  const ScratchFolder folder;
  const std::map<std::string, std::string> cases = {
      {R"("model_type": "gpt2")", "'gpt2' is not among those known: llama, mistral"},
      {R"("hidden_size": null)", R"(no "hidden_size")"},
      {R"("hidden_size": "64")", "whole numbers"},
      {R"("num_attention_heads": 0)", "whole numbers from 1"},
      {R"("num_key_value_heads": 3)", "equal groups"},
      {R"("dtype": null)", "give --dtype"},
      {R"("architectures": ["Qwen3MoeForTokenClassification"])", "causal"},
      {R"("quantization_config": {"quant_method": "awq"})", "'awq'"},
      {R"("vocab_size": 1000000000, "hidden_size": 1000000000, "dtype": "float64")", "overflows"},
      {R"("num_hidden_layers": 1000000000)", "at most 4096 layers"},
      {R"("num_experts": 65537)", "262144 experts"},
      {R"("num_hidden_layers": 1)", "--from: pp=2 is more than"},
      {R"("num_experts": 3)", "--from: ep=2 does not divide"},
      {R"("num_attention_heads": 2)", "--to: tp=4 ranks cannot share"}};
  for (const auto& [field, words] : cases) {
    write_file(folder / "config.json", small_config(field));
    EXPECT_TRUE(exits_with(1, {words}, plan_job(folder.path(), "pp=2,fsdp=2,ep=2", "tp=4")));
  }
}

TEST(PlanJob, MistakesExitWithTwo) {
  const std::map<std::string, std::string> layouts = {{"fsdp", "fsdp=64"},
                                                      {"fsdp=0", "from 1 to"},
                                                      {"fsdp=2,", "NAME=N"},
                                                      {"zero=3", "unknown degree 'zero'"},
                                                      {"hsdp=8", "4x128"},
                                                      {"hsdp=2x4,dp=2", "dp twice"},
                                                      {"fsdp=4,ep=8", "ep adds no ranks"},
                                                      {"fsdp=16385", "at most 16384"},
                                                      {"dp=1048576,tp=1048576", "more than"}};
  for (const auto& [layout, words] : layouts) {
    EXPECT_TRUE(exits_with(2, {"--from", words}, plan_job(kQwen, layout, "tp=8")));
  }
  for (const Arguments& flags : std::vector<Arguments>{{"--nic-rate", "400"},
                                                       {"--nic-rate", "infG"},
                                                       {"--request-rate", "0"},
                                                       {"--nics-per-host", "9"},
                                                       {"--transport", "local"},
                                                       {"--dtype", "F4"},
                                                       {"--shape", "4x4"},
                                                       {"--rank", "1"},
                                                       {"--rank", "8", "--show", "tensors"},
                                                       {"--show", "hosts"}}) {
    EXPECT_TRUE(exits_with(2, {flags[0]}, plan_job(kQwen, "fsdp=8", "tp=8", flags)));
  }
  const Arguments sides = {"plan", "--from", "fsdp=2", "--to", "1:R"};
  EXPECT_TRUE(exits_with(2, {"--model or --shape"}, run_command(sides)));
  EXPECT_TRUE(exits_with(2, {"needs --model"}, run_command(sides + Arguments{"--shape", "4x4"})));
}

}  // namespace
}  // namespace shardwire::test
