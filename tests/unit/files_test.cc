#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "absl/strings/str_replace.h"
#include "client/cluster/result_folder.h"
#include "client/display/text.h"
#include "coordinator/serving/rate_limit.h"
#include "core/checkpoint/checkpoint.h"
#include "core/files/blob_store.h"
#include "core/os/machine.h"
#include "core/transport/rpc.h"
#include "tests/unit/fixtures.h"

namespace mlctl {
namespace {

using ::testing::HasSubstr;

class FilesTest : public ::testing::Test {
 protected:
  std::string PackageError(const v1::Package& manifest) {
    return std::string(Package::Open(folder_.Write("package", PackageBytes(manifest, 4))).status().message());
  }
  bool FolderIsEmpty() const { return std::filesystem::is_empty(folder_.path()); }

  TempFolder folder_;
};

TEST_F(FilesTest, ACheckpointWithAnyByteChangedOrCutOffIsRefused) {
  const std::string values = FloatBytes(1, 6);
  const Path path = folder_.path() / "checkpoint";
  ASSERT_TRUE(WriteCheckpoint(path, Parse<v1::Progress>("step: 12 threshold: 0.1"),
                              {{.name = "model/weight", .dtype = "F32", .shape = {2, 3}, .bytes = values}})
                  .ok());
  EXPECT_EQ(Must(Checkpoint::Open(path)).progress.threshold(), 0.1);
  const std::string whole = Must(ReadFile(path, 1 << 20));
  for (size_t i = 0; i < whole.size(); ++i) {
    std::string changed = whole;
    changed[i] ^= 1;
    EXPECT_TRUE(absl::IsDataLoss(Checkpoint::Open(folder_.Write("changed", changed)).status())) << "byte " << i;
    EXPECT_TRUE(absl::IsDataLoss(Checkpoint::Open(folder_.Write("cut", whole.substr(0, i))).status())) << "size " << i;
  }
}

TEST_F(FilesTest, APackageMayCallOnlyListedOperatorsOnEarlierNodes) {
  v1::Package manifest = QuadraticManifest(4);
  EXPECT_EQ(PackageError(manifest), "");
  v1::Node& node = *manifest.mutable_train()->mutable_nodes(2);
  for (const char* name :
       {"aten::from_file", "aten::set_.source_Storage", "c10d::allreduce_", "mv", "aten::", "aten::#"}) {
    node.set_op(name);
    EXPECT_THAT(PackageError(manifest), HasSubstr("not an operator that workers allow")) << name;
  }
  node.set_op("aten::mv");
  node.mutable_args(0)->set_node(2);
  EXPECT_THAT(PackageError(manifest), HasSubstr("node 2 refers to something that is not there"));
}

TEST_F(FilesTest, APackageFromALaterReleaseSaysSo) {
  const std::string later =
      absl::StrReplaceAll(PackageBytes(QuadraticManifest(4), 4), {{R"("version":"1")", R"("version":"2")"}});
  EXPECT_THAT(Package::Open(folder_.Write("package", later)).status().message(), HasSubstr("upgrade mlctl"));
}

TEST_F(FilesTest, ABlobIsStoredOnlyUnderItsOwnHash) {
  const BlobStore store(folder_.path());
  EXPECT_EQ(Sha256("abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  EXPECT_FALSE(store.Write("../" + Sha256("abc").substr(3)).ok());
  {
    BlobWriter wrong = Must(store.Write(Sha256("abc")));
    ASSERT_TRUE(wrong.Append("ab").ok());
    EXPECT_TRUE(absl::IsDataLoss(wrong.Commit()));
  }
  EXPECT_TRUE(FolderIsEmpty());
  BlobWriter right = Must(store.Write(Sha256("abc")));
  ASSERT_TRUE(right.Append("ab").ok() && right.Append("c").ok() && right.Commit().ok());
  EXPECT_TRUE(store.Claim(Sha256("abc")));
}

TEST_F(FilesTest, AServerCannotWriteOutsideTheResultsFourFiles) {
  {
    ResultFolder result(folder_.path());
    for (const char* name : {"../escaped", "/tmp/escaped", "model.py", "./job.yaml", ""}) {
      EXPECT_FALSE(result.Append(name, "x").ok()) << name;
    }
    ASSERT_TRUE(result.Append("job.yaml", "x").ok());
    EXPECT_FALSE(result.Commit().ok());
  }
  EXPECT_TRUE(FolderIsEmpty());
}

TEST_F(FilesTest, CoresAndMemoryFollowTheCgroup) {
  folder_.Write("cpu.max", "max 100000\n");
  folder_.Write("memory.max", "max\n");
  const int cores = UsableCores(folder_.path());
  EXPECT_GT(UsableMemory(folder_.path()), 1'000'000);
  folder_.Write("cpu.max", "100000000 100000\n");
  EXPECT_EQ(UsableCores(folder_.path()), cores);
  folder_.Write("cpu.max", "50000 100000\n");
  folder_.Write("memory.max", "1000000\n");
  EXPECT_EQ(UsableCores(folder_.path()), 1);
  EXPECT_EQ(UsableMemory(folder_.path()), 1'000'000);
}

TEST_F(FilesTest, CoresAndMemoryFollowACgroupOfVersionOne) {
  const int cores = UsableCores(folder_.path());
  folder_.Write("cpu/cpu.cfs_period_us", "100000\n");
  folder_.Write("cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(UsableCores(folder_.path()), cores);
  folder_.Write("cpu/cpu.cfs_quota_us", "50000\n");
  folder_.Write("memory/memory.limit_in_bytes", "1000000\n");
  EXPECT_EQ(UsableCores(folder_.path()), 1);
  EXPECT_EQ(UsableMemory(folder_.path()), 1'000'000);
}

TEST(Connection, SendsNoTokenOffTheMachineInPlainText) {
  EXPECT_THAT(Connection::Open({.address = "127.0.0.2:1", .token = "t", .certificate = "", .server_name = ""})
                  .status()
                  .message(),
              HasSubstr("no certificate"));
}

TEST(RateLimit, AdmitsABurstAndThenTheRate) {
  RateLimit limit(/*per_second=*/4, /*burst=*/10);
  const auto admitted = [&](absl::Duration now) {
    int count = 0;
    while (count < 100 && limit.Admit(now)) ++count;
    return count;
  };
  EXPECT_EQ(admitted(absl::Seconds(100)), 10);
  EXPECT_EQ(admitted(absl::Seconds(101)), 4);
  EXPECT_EQ(admitted(absl::Seconds(900)), 10);
}

TEST(Printable, KeepsTextAndDropsWhatCommandsATerminal) {
  EXPECT_EQ(Printable("é 数\n\t\x1b[2J\r\xc2\x9b"), "é 数\n\t?[2J??");
}

}  // namespace
}  // namespace mlctl
