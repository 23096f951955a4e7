#include "net/auth/token.hpp"

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include <gmock/gmock.h>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "tests/support/errors.hpp"

namespace shardwire::net {
namespace {

using namespace std::string_literals;

template <class Unit>
std::string in_wide_units(std::basic_string_view<Unit> text, bool big_endian) {
  std::string bytes;
  for (const Unit unit : text) {
    for (std::size_t i = 0; i < sizeof unit; ++i) {
      bytes += static_cast<char>(unit >> (8 * (big_endian ? sizeof unit - 1 - i : i)));
    }
  }
  return bytes;
}

class SavedTokens : public ::testing::Test {
 public:
  void SetUp() override {
    std::filesystem::create_directories(folder / "shardwire");
    ::setenv("XDG_CONFIG_HOME", folder.c_str(), 1);
  }
  void TearDown() override { std::filesystem::remove_all(folder); }

  [[nodiscard]] std::string from_file(const std::string& saved) const {
    const auto path = folder / "shardwire/token";
    std::ofstream(path, std::ios::binary) << saved;
    std::filesystem::permissions(path, std::filesystem::perms::owner_all);
    ::unsetenv("SHARDWIRE_TOKEN");
    return resolve_token("");
  }

  /// As `SHARDWIRE_TOKEN=$(cat FILE)` sets it.
  static std::string from_environment(std::string saved) {
    std::erase(saved, '\0');
    ::setenv("SHARDWIRE_TOKEN", saved.c_str(), 1);
    return resolve_token("");
  }

  std::filesystem::path folder =
      std::filesystem::temp_directory_path() / fmt::format("token-{}", random_id());
};

TEST_F(SavedTokens, AreTheSameHoweverTheyWereSavedAndPassed) {
  std::vector<std::string> forms = {"top secret", "top secret\r\n", "\n top secret \t\r\n\r\n",
                                    "\ufefftop secret", "\ufeff\ufeff top secret\r\n"};
  for (const bool big_endian : {false, true}) {
    forms.push_back(in_wide_units<char16_t>(u"\ufefftop secret", big_endian));
    forms.push_back(in_wide_units<char16_t>(u"\ufefftop secret \r\n", big_endian));
    forms.push_back(in_wide_units<char32_t>(U"\ufefftop secret\r\n", big_endian));
  }
  for (const std::string& saved : forms) {
    SCOPED_TRACE(::testing::PrintToString(saved));
    EXPECT_EQ(from_file(saved), "top secret");
    EXPECT_THAT(advise_on_token("top secret"), ::testing::HasSubstr("used the file"));
    EXPECT_EQ(from_environment(saved), "top secret");
    EXPECT_THAT(advise_on_token("top secret"), ::testing::HasSubstr("used SHARDWIRE_TOKEN"));
    EXPECT_EQ(resolve_token(saved), "top secret");
  }
}

TEST_F(SavedTokens, MayBeInAnyScript) {
  EXPECT_EQ(from_file("\ufeffпароль🔑\r\n"), "пароль🔑");
  for (const bool big_endian : {false, true}) {
    EXPECT_EQ(from_file(in_wide_units<char16_t>(u"\ufeffпароль🔑\r\n", big_endian)), "пароль🔑");
    EXPECT_EQ(from_file(in_wide_units<char16_t>(u"\ufeffcafé", big_endian)), "café");
  }
}

TEST_F(SavedTokens, KeepAllOtherBytesAndARefusalSaysSo) {
  for (const std::string& token :
       {"two\r\nlines"s, "caf\xe9"s, "nul\0inside"s, "in\ufeffside"s, "no-break\u00a0"s,
        "n\0o\0 \0m\0a\0r\0k\0"s, "\xff\xfe\x91\x3c\x07\xa5\x5e\x81"s, "\xfe\xff\x80"s,
        "\xff\xfex\0y\0\x00\xd8"s}) {
    EXPECT_EQ(from_file(token), token);
    EXPECT_EQ(resolve_token(token), token);
    EXPECT_THAT(advise_on_token(token), ::testing::HasSubstr("other than printable ASCII"));
  }
}

TEST_F(SavedTokens, WithNothingLeftAreRefused) {
  for (const std::string& saved : {"\ufeff"s, "\ufeff\r\n"s, "\xff\xfe\r\0\n\0"s, " \n"s}) {
    EXPECT_TRUE(test::fails_with(ErrorCode::AuthFailed, {"is empty"},
                                 [&] { static_cast<void>(from_file(saved)); }));
    EXPECT_TRUE(
        test::fails_with(ErrorCode::InvalidArgument, {"blank"}, [&] { resolve_token(saved); }));
  }
}

}  // namespace
}  // namespace shardwire::net
