// Holds answers to the accuracy rule, and sums up how they did.
#pragma once

#include <cstdint>
#include <string>

#include "attnd/client/client.h"

namespace attnd::cli {

struct Verification {
  int64_t checked = 0;
  int64_t wrong = 0;
  int64_t too_large = 0;   // To be checked.
  double worst_share = 0;  // The largest error of any output, over what the rule allows.
  std::string failure;     // Of the first wrong answer.

  // `request` is valid, and has no bias or mask. Of a large answer, a sample of rows is checked.
  void Check(const client::Request& request, client::Result& result);
  // The same, with a sample of KV heads.
  void Check(const client::BackwardRequest& request, client::Gradients& gradients);

  std::string Summary() const;
};

}  // namespace attnd::cli
