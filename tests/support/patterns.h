// These add sparse patterns to a case. The positions of its keys must fit 32 bits.
#pragma once

#include <cstdint>
#include <functional>

#include "tests/support/case.h"
#include "tests/support/draw.h"
#include "tests/support/random.h"

namespace attnd::test {

// A QueryPlace names a query, and says how many keys its sequence has.
struct QueryPlace {
  int32_t sequence, row, kv_len;
};

// The functions give keys, which count from 0. These two turn them into positions.
void SetKeyRanges(Case& c, const std::function<Range(QueryPlace)>& range_of);
void SetKeyIndices(Case& c, int64_t lists, int64_t count,
                   const std::function<int32_t(QueryPlace, int32_t entry)>& key_of);

// Adds a block mask with all its axes but the first `broadcast` ones.
void SetBlockMask(Case& c, int64_t size, int broadcast, double share_shown, Random& random);

// Each of these draws one pattern. Ranges may be empty or reach past the keys. Lists have repeats.
void DrawKeyRanges(Case& c, Random& random);
void DrawBlockMask(Case& c, Random& random);
void DrawKeyIndices(Case& c, Random& random);

// Returns DrawCase(seed) with one or more patterns. It has key indices if and only if `indexed`.
Case DrawSparseCase(uint64_t seed, bool indexed, const DrawLimits& limits = {});

}  // namespace attnd::test
