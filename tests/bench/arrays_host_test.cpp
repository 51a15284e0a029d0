#include <algorithm>
#include <bit>
#include <cmath>
#include <random>

#include <hmoe/core/element.hpp>

#include "arrays/array.hpp"
#include "arrays/npy.hpp"
#include "bench/scratch_folder.hpp"
#include "support/errors.hpp"

namespace hmoe::test {
namespace {

using namespace std::string_literals;
using bench::read_array;
using Npy = in_scratch_folder;
using Safetensors = in_scratch_folder;

std::string npy_file(const std::string& dtype, const std::string& shape, const std::string& data,
                     const std::string& fortran_order = "False") {
  const std::string header =
      "{'descr': '" + dtype + "', 'fortran_order': " + fortran_order + ", 'shape': " + shape + ", }\n";
  return "\x93NUMPY\1\0"s + static_cast<char>(header.size()) + '\0' + header + data;
}

TEST_F(Npy, ReadsEveryDtypeInBothByteOrders) {
  const std::vector<std::tuple<std::string, std::string, double>> samples{
      {"<f2", "\x00\xbe"s, -1.5},
      {">f2", "\xbe\x00"s, -1.5},
      {"<f4", "\0\0\xc0\xbf"s, -1.5},
      {">f8", "\xbf\xf8\0\0\0\0\0\0"s, -1.5},
      {"|b1", "\x01", 1},
      {"|i1", "\xfe", -2},
      {"|u1", "\xfe", 254},
      {"<i2", "\xfe\xff", -2},
      {">u2", "\xff\xfe", 65534},
      {">i4", "\xff\xff\xff\xfe", -2},
      {"<u4", "\xfe\xff\xff\xff", 4294967294},
      {"<i8", "\xfe\xff\xff\xff\xff\xff\xff\xff", -2},
      {"<u8", "\0\0\0\0\0\0\0\x80"s, 0x1p63}};
  for (const auto& [dtype, bytes, value] : samples) {
    EXPECT_EQ(read_array<double>(save("a.npy", npy_file(dtype, "(1,)", bytes))).values, std::vector{value})
        << dtype;
  }
}

TEST_F(Npy, ReordersFortranArrays) {
  std::string data;
  for (int k = 0; k < 2; ++k) {
    for (int j = 0; j < 3; ++j) {
      for (int i = 0; i < 2; ++i) data += static_cast<char>(i * 100 + j * 10 + k);
    }
  }
  const auto read = read_array<std::int64_t>(save("a.npy", npy_file("|u1", "(2, 3, 2)", data, "True")));
  EXPECT_EQ(read.shape, (bench::extents{2, 3, 2}));
  EXPECT_EQ(read.values, (std::vector<std::int64_t>{0, 1, 10, 11, 20, 21, 100, 101, 110, 111, 120, 121}));
}

TEST_F(Npy, ReadsLaterVersionsScalarsAndEmptyArrays) {
  const std::string header = R"({"shape":(),"fortran_order":False,"descr":"|u1"})";
  const std::string file = "\x93NUMPY\3\0"s + static_cast<char>(header.size()) + "\0\0\0"s + header + "\7";
  EXPECT_EQ(read_array<float>(save("a.npy", file)).values, std::vector{7.0F});
  EXPECT_EQ(read_array<float>(save("a.npy", npy_file("<f4", "(0, 8)", "", "True"))).shape,
            (bench::extents{0, 8}));
}

TEST_F(Npy, WritesWhatNumPyWrites) {
  std::string expected = "\x93NUMPY\1\0v\0{'descr': '<i4', 'fortran_order': False, 'shape': (2,), }"s;
  expected.resize(127, ' ');
  EXPECT_EQ(bench::to_npy<std::int32_t>({{2}, {1, -1}}), expected + "\n\1\0\0\0\xff\xff\xff\xff"s);
}

TEST_F(Npy, NamesTheFileAndTheCause) {
  const std::vector<std::pair<std::string, std::string>> faults{
      {"", "is empty"},
      {"0.5,0.25\n", "not a .npy file"},
      {"PK\3\4....", "np.savez"},
      {"\x93NUMPY\4\0"s, "version 4"},
      {"\x93NUMPY\2\0\xff\xff\xff\xff"s, "header of 4294967295 bytes"},
      {npy_file("<f4", "(2,)", "1234567"), "needs 8 bytes, but only 7 remain"},
      {npy_file("<f4", "(1,)", "12345"), "1 bytes more"},
      {npy_file("<f4", "(1000000, 1000000)", "1234"), "needs 4000000000000 bytes"},
      {npy_file("<f4", "(4294967296, 4294967296)", ""), "more data than the file holds"},
      {npy_file("<f4", "(-1,)", ""), "shape is (-1,)"},
      {npy_file("<f4", "(1,)", "1234", "maybe"), "fortran_order is maybe"},
      {npy_file("|O", "(1,)", "1234"), "dtype |O"},
      {npy_file("<V2", "(1,)", "12"), "astype(np.float32)"},
      {npy_file("<f2", "(1,)", "\x00\xbe"s), "holds -1.5"}};
  for (const auto& [bytes, cause] : faults) {
    const auto path = save("bad.npy", bytes);
    EXPECT_TRUE(refuses({"bad.npy", cause}, [&] { read_array<std::int64_t>(path); }));
  }
  EXPECT_TRUE(refuses({"absent.npy", "No such file"}, [&] { read_array<float>(folder / "absent.npy"); }));
}

TEST_F(Npy, RefusesEveryTruncation) {
  const std::string whole = npy_file("<i2", "(2, 2)", "12345678");
  for (std::size_t size = 1; size < whole.size(); ++size) {
    EXPECT_TRUE(refuses({"truncated"}, [&] { read_array<float>(save("a.npy", whole.substr(0, size))); }))
        << size;
  }
}

TEST_F(Npy, DamagedFilesAreReadWholeOrRefused) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    std::string bytes = npy_file("<i2", "(2, 3)", "123456789012", "True");
    bytes[random() % bytes.size()] = static_cast<char>(random());
    try {
      EXPECT_EQ(read_array<double>(save("a.npy", bytes)).values.size(), 6U) << bytes;
    } catch (const error& failure) {
      EXPECT_EQ(failure.code(), errc::invalid_argument);
    }
  }
}

TEST_F(Npy, RefusesTheBitsOfFloatsForRealValues) {
  // Each is 1.5 and then -2, but for the last, whose numbers are both negative.
  const std::vector<std::tuple<std::string, std::string, std::string>> samples{
      {"<u2", "\xc0\x3f\x00\xc0"s, "bfloat16"},      {"<i2", "\xc0\x3f\x00\xc0"s, "bfloat16"},
      {">i2", "\x3e\x00\xc0\x00"s, "float16"},       {"<i4", "\xc0\x3f\0\0\0\xc0\0\0"s, "bfloat16"},
      {"<i4", "\0\0\xc0\x3f\0\0\0\xc0"s, "float32"}, {"|u1", "\x3c\xc0", "FP8"},
      {"<i2", "\xc0\xbf\x80\xff"s, "bfloat16"}};
  for (const auto& [dtype, bytes, source] : samples) {
    const auto path = save("bits.npy", npy_file(dtype, "(2,)", bytes));
    EXPECT_TRUE(refuses({"bits.npy", dtype, source}, [&] { read_array<float>(path); }));
  }
  EXPECT_EQ(read_array<float>(save("a.npy", npy_file("<i2", "(2,)", "\x2c\x01\xfe\xff"))).values,
            (std::vector<float>{300, -2}));
  EXPECT_EQ(read_array<float>(save("a.npy", npy_file("<i4", "(2,)", "\3\0\0\0\xf0\xd8\xff\xff"s))).values,
            (std::vector<float>{3, -10000}));
}

/// A file of `encode(value)` for `count` draws from a bell curve.
template <class Encode>
std::string bell_file(const std::string& dtype, int count, float mean, float deviation,
                      const Encode& encode) {
  std::mt19937 random(count);
  std::normal_distribution<float> bell(mean, deviation);
  std::string data;
  for (int i = 0; i < count; ++i) {
    const auto stored = encode(bell(random));
    data.append(reinterpret_cast<const char*>(&stored), sizeof stored);
  }
  return npy_file(dtype, "(" + std::to_string(count) + ",)", data);
}

TEST_F(Npy, RefusesBitsThatWereViewedOrCastAsAnotherType) {
  for (const int count : {256, 4096}) {
    for (const auto& [mean, deviation] :
         {std::pair{0.0F, 1.0F}, {0.0F, 0.2F}, {-2.0F, 2.0F}, {1.0F, 20.0F}}) {
      const auto check = [&, m = mean, d = deviation](const char* dtype, const char* source,
                                                      const auto& encode) {
        const auto path = save("bits.npy", bell_file(dtype, count, m, d, encode));
        EXPECT_TRUE(refuses({"bits.npy", source}, [&] { read_array<float>(path); }))
            << dtype << ", " << count << " values around " << m << " within " << d;
      };
      // A fifth of the experts are masked.
      const auto masked = [i = std::make_shared<int>()](float value) {
        return ++*i % 5 == 0 ? -INFINITY : value;
      };
      check("<f2", "bits of bfloat16", [](float value) { return bfloat16(value); });
      check("<f2", "bits of bfloat16", [&](float value) { return bfloat16(masked(value)); });
      check("<f4", "bits of bfloat16", [](float value) { return static_cast<float>(bfloat16(value).bits); });
      check("<f4", "bits of bfloat16", [&](float value) {
        return static_cast<float>(std::bit_cast<std::int16_t>(bfloat16(masked(value))));
      });
      check("|i1", "bits of FP8", [](float value) { return float8_e4m3(value); });
      check("|u1", "bits of FP8", [](float value) { return float8_e4m3(value); });
      check("|i1", "bits of FP8",
            [](float value) { return static_cast<std::uint8_t>(float16(value).bits >> 8); });
    }
  }
}

TEST_F(Npy, ReadsTrueValuesOfTheSameTypes) {
  for (const int count : {8, 64, 256, 4096}) {
    for (const float mean : {0.0F, -2.0F, 1.5F, 6.0F}) {
      for (const float deviation : {0.02F, 0.5F, 1.0F, 4.0F}) {
        const auto check = [&](const char* dtype, const auto& encode) {
          const auto path = save("a.npy", bell_file(dtype, count, mean, deviation, encode));
          EXPECT_NO_THROW(read_array<float>(path))
              << dtype << ", " << count << " values around " << mean << " within " << deviation;
        };
        check("<f2", [](float value) { return float16(value); });
        check("<f2", [](float value) { return float16(value > 0 ? 2.0F : -2.0F); });
        check("<f4", [](float value) { return std::round(value); });
        check("<f4", [](float value) { return std::round(value) - 10000; });
        check("<f4", [](float value) { return std::round(value) * 10000; });
        check("|i1",
              [](float value) { return static_cast<std::int8_t>(std::clamp(value * 20, -127.0F, 127.0F)); });
      }
    }
  }
}

std::string safetensors_file(const std::string& header, const std::string& data) {
  return static_cast<char>(header.size()) + std::string(7, '\0') + header + data;
}

std::string one_tensor(const std::string& dtype, const std::string& shape, const std::string& data) {
  return safetensors_file(R"({"__metadata__":{"format":"pt"},"t":{"dtype":")" + dtype + R"(","shape":)" +
                              shape + R"(,"data_offsets":[0,)" + std::to_string(data.size()) + "]}}  ",
                          data);
}

TEST_F(Safetensors, ReadsEveryDtype) {
  const std::vector<std::tuple<std::string, std::string, double>> samples{
      {"BF16", "\xc0\xbf", -1.5},
      {"F16", "\x00\xbe"s, -1.5},
      {"F32", "\0\0\xc0\xbf"s, -1.5},
      {"F64", "\0\0\0\0\0\0\xf8\xbf"s, -1.5},
      {"BOOL", "\x01", 1},
      {"I8", "\xfe", -2},
      {"U8", "\xfe", 254},
      {"I16", "\xfe\xff", -2},
      {"U16", "\xfe\xff", 65534},
      {"I32", "\xfe\xff\xff\xff", -2},
      {"U32", "\xfe\xff\xff\xff", 4294967294},
      {"I64", "\xfe\xff\xff\xff\xff\xff\xff\xff", -2},
      {"U64", "\0\0\0\0\0\0\0\x80"s, 0x1p63}};
  for (const auto& [dtype, bytes, value] : samples) {
    const auto read = read_array<double>(save("a.safetensors", one_tensor(dtype, "[2,1]", bytes + bytes)));
    EXPECT_EQ(read.shape, (bench::extents{2, 1})) << dtype;
    EXPECT_EQ(read.values, (std::vector{value, value})) << dtype;
  }
}

TEST_F(Safetensors, NamesTheFileAndTheCause) {
  const std::vector<std::pair<std::string, std::string>> faults{
      {"", "is empty"},
      {npy_file("<f4", "(1,)", "1234"), "not a safetensors file"},
      {safetensors_file("{\"t\":", ""), "not a JSON object"},
      {safetensors_file("{}", ""), "holds 0 tensors"},
      {safetensors_file(R"({"a":{},"b":{}})", ""), "holds 2 tensors"},
      {safetensors_file(R"({"a":3})", ""), "needs a dtype"},
      {safetensors_file(R"({"a":{"dtype":"U8","shape":[1],"data_offsets":[1,2]}})", "12"), "(1, 2)"},
      {one_tensor("F32", "[-1]", "1234"), "needs a dtype, a shape"},
      {one_tensor("F32", "[2]", "1234"), "needs 8 bytes"},
      {one_tensor("F32", "[1]", "1234") + "5", "too long"},
      {one_tensor("F32", "[4294967296,4294967296]", ""), "more data than the file holds"},
      {one_tensor("F8_E4M3", "[1]", "1"), "F8_E4M3"},
      {one_tensor("I16", "[1]", "\xc0\x3f"), "bits of bfloat16"}};
  for (const auto& [bytes, cause] : faults) {
    const auto path = save("bad.safetensors", bytes);
    EXPECT_TRUE(refuses({"bad.safetensors", cause}, [&] { read_array<float>(path); }));
  }
  const std::string whole = one_tensor("BF16", "[2]", "1234");
  for (std::size_t size = 1; size < whole.size(); ++size) {
    const auto path = save("a.safetensors", whole.substr(0, size));
    EXPECT_TRUE(refuses({"truncated"}, [&] { read_array<float>(path); })) << size;
  }
}

}  // namespace
}  // namespace hmoe::test
