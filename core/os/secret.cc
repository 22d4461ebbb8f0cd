#include "core/os/secret.h"

#include <openssl/crypto.h>
#include <unistd.h>

#include "absl/log/check.h"
#include "absl/strings/escaping.h"

namespace mlctl {

std::string RandomHex(int bytes) {
  std::string random(bytes, '\0');
  PCHECK(getentropy(random.data(), random.size()) == 0);
  return absl::BytesToHexString(random);
}

bool SameSecret(std::string_view a, std::string_view b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

}  // namespace mlctl
