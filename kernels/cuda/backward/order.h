// This file defines the order of a part's key items. Host and device share this code.
#pragma once

#include <cstdint>

#include "attnd/kernels/band.h"

namespace attnd::gpu::backward {

// A KeyOrder numbers the tiles of keys of some strands (see Strands). Each strand's tiles come in
// ascending order, so an item's turn depends only on items before it. Under a causal mask, those
// are also the longer ones.
//
// The strands go in groups, and their tiles are cut into sections. In phase p, group p has its
// first section, group p - 1 its second, and so on. Within a phase, the strands alternate. Items of
// unlike lengths so run side by side, and end at unlike times. Items that end together would be
// followed by items that start together, and those have to queue for their turns.
struct KeyOrder {
  struct Place {
    int32_t strand, tile;
  };

  int32_t strands = 0, tiles = 0;
  int32_t group_strands = 1;  // The first group may have fewer.
  int32_t section_tiles = 1;  // The last section may have fewer.

  ATTND_HOST_DEVICE Place At(int32_t index) const {
    const int32_t sections = CeilDiv(tiles, section_tiles);
    const int32_t last_tiles = tiles - (sections - 1) * section_tiles;
    const int32_t missing = CeilDiv(strands, group_strands) * group_strands - strands;
    const auto strands_before = [&](int32_t group) {
      return Max(0, Min(strands, group * group_strands - missing));
    };
    const auto items_before = [&](int32_t phase) {
      int32_t items = strands_before(phase - sections + 1) * last_tiles;
      for (int32_t n = 0; n + 1 < sections; ++n) items += strands_before(phase - n) * section_tiles;
      return items;
    };
    int32_t phase = index / tiles / group_strands;
    while (items_before(phase + 1) <= index) ++phase;
    index -= items_before(phase);

    Range own = {strands_before(phase - sections + 1), strands_before(phase + 1)};
    int32_t tile = 0;
    if (index >= own.size() * last_tiles) {  // The group in its last section has ended.
      index -= own.size() * last_tiles;
      tile = last_tiles;
      own.begin = strands_before(phase - sections + 2);
    }
    const int32_t strand = own.begin + index % own.size();
    const int32_t section = phase - (strand + missing) / group_strands;
    return {strand, section * section_tiles + tile + index / own.size()};
  }
};

}  // namespace attnd::gpu::backward
