// Puts the options of a call on the wire, and says which of them are cut when a request is split.
// The rest of the client passes options on without naming them. Problem::Create() validates them.
#pragma once

#include <array>

#include "attnd/client/cache.h"
#include "attnd/v1/options.pb.h"

namespace attnd::client {

// These lists hold no value, one for all sequences, or one for each sequence.
inline constexpr std::array kPerSequenceOptions = {&AttentionOptions::q_offset,
                                                   &AttentionOptions::k_offset};
// These hold rows of one value for each head: no row, one for all sequences, or one for each.
inline constexpr std::array kPerHeadOptions = {&AttentionOptions::alibi_slopes,
                                               &AttentionOptions::sinks};
// These hold such rows for the KV heads, or else one value for all.
inline constexpr std::array kPerKvHeadOptions = {
    &AttentionOptions::q_scale, &AttentionOptions::k_scale, &AttentionOptions::v_scale};

v1::AttentionOptions ToMessage(const AttentionOptions& options);
v1::AttentionOptions ToMessage(const StepOptions& options);

}  // namespace attnd::client
