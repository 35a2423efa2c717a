// Shares out the work on a bias's gradient, so that no two workers add to the same sum. Every
// device does it this way.
#pragma once

#include <cstdint>

#include "attnd/kernels/band.h"

namespace attnd {

// A BiasAxis is one axis of the scores, cut into tiles. If the bias has that axis, each tile goes
// to another worker. If the bias is broadcast along it, one worker takes all tiles in turn.
struct BiasAxis {
  Range all;
  int32_t tile;
  bool broadcast;

  ATTND_HOST_DEVICE int64_t shares() const {
    return broadcast ? Min(1, all.size()) : CeilDiv(all.size(), tile);
  }

  // Returns this axis's range for worker number `index`, and leaves the number for the other axes.
  ATTND_HOST_DEVICE Range TakeShare(int64_t& index) const {
    if (broadcast) return all;
    const int32_t begin = all.begin + static_cast<int32_t>(index % shares()) * tile;
    index /= shares();
    return {begin, Min(begin + tile, all.end)};
  }
};

}  // namespace attnd
