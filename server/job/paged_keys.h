// K and V that lie in a device's cache memory, and outlive the jobs that use them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "attnd/kernels/copy.h"
#include "attnd/kernels/fp8.h"
#include "attnd/kernels/problem.h"
#include "server/job/page_format.h"
#include "server/scheduler/role.h"

namespace attnd {

// PagedKeys tells a job where the k and v of its one sequence lie.
struct PagedKeys {
  std::span<std::byte> pool;
  PageFormat format;
  std::span<const int32_t> pages;  // The pages that hold keys, in the order of the keys.
  Range absent;                    // The places in the page table whose pages a window has freed.
  Range sent;                      // The last tokens, which the request carries as its k and v.
  // Those tokens are in their pages already, so their bytes are dropped.
  bool already_stored = false;

  static bool Holds(Role role) { return role == Role::kK || role == Role::kV; }

  // The kernels' page table has a place for every kPageTokens keys, with -1 for an absent page.
  int64_t table_size() const { return std::ssize(pages) + absent.size(); }
  int32_t PageAt(int32_t place) const {
    return absent.contains(place) ? -1
                                  : pages[place < absent.begin ? place : place - absent.size()];
  }
  // Returns the tables of `rows`, one after another. It makes them in `storage`, unless they are
  // just the pages of one row.
  static std::span<const int32_t> Table(std::span<const PagedKeys> rows,
                                        std::vector<int32_t>& storage) {
    if (rows.size() == 1 && rows.front().absent.empty()) return rows.front().pages;
    for (const PagedKeys& row : rows) {
      const auto gap = row.absent.empty() ? row.pages.end() : row.pages.begin() + row.absent.begin;
      storage.insert(storage.end(), row.pages.begin(), gap);
      storage.insert(storage.end(), row.absent.size(), -1);
      storage.insert(storage.end(), gap, row.pages.end());
    }
    return storage;
  }

  // Puts the pages in the place of k and v. `table` is the page table on the device.
  void Bind(const int32_t* table, Buffers& buffers) const {
    buffers.k = Row(0, PagePart::kK, 0);
    buffers.v = Row(0, PagePart::kV, 0);
    if (format.fp8) {
      buffers.page_scales = reinterpret_cast<float*>(Row(0, PagePart::kKScales, 0));
    }
    buffers.page_table = {
        .pages = table,
        .pool_pages = static_cast<int32_t>(std::ssize(pool) / PageFormat::kPageUnitBytes)};
    buffers.page_stride_bytes = PageFormat::kPageUnitBytes;
  }

  // Returns how many bytes of the sequence's k or v come before those that are sent.
  int64_t BytesBefore(Role role) const { return sent.begin * format.sent_row_bytes(role); }
  int64_t SentBytes(Role role) const { return sent.size() * format.sent_row_bytes(role); }

  // Adds the copies that store `data`, which starts `offset` bytes into the k or v that is sent.
  // The pages are not FP8.
  void AddCopies(Role role, int64_t offset, std::string_view data, bool pinned,
                 std::vector<Copy>& to) const {
    if (already_stored) return;
    const int64_t full = kPageTokens * format.sent_row_bytes(role);
    for (int64_t at = BytesBefore(role) + offset; !data.empty();) {
      const int64_t bytes = std::min(std::ssize(data), full - at % full);
      if (const int32_t page = PageAt(static_cast<int32_t>(at / full)); page >= 0) {
        to.push_back({Row(page, ElementsOf(role), 0) + at % full, data.data(), bytes, pinned});
      }
      data.remove_prefix(bytes);
      at += bytes;
    }
  }

  // Adds the work that stores the k or v that is sent in pages of FP8. It lies at `data` on the
  // device.
  void AddQuantizations(Role role, const std::byte* data, std::vector<Quantization>& to) const {
    if (already_stored || format.dim(role) == 0) return;
    for (int32_t token = sent.begin; token < sent.end;) {
      const int32_t first = token % kPageTokens;
      const int32_t tokens = Min(sent.end - token, kPageTokens - first);
      if (const int32_t page = PageAt(token / kPageTokens); page >= 0) {
        to.push_back({.from = data + (token - sent.begin) * format.sent_row_bytes(role),
                      .codes = reinterpret_cast<uint8_t*>(Row(page, ElementsOf(role), first)),
                      .scales = reinterpret_cast<float*>(Row(page, ScalesOf(role), first)),
                      .rows = static_cast<int32_t>(tokens * format.kv_heads),
                      .dim = static_cast<int16_t>(format.dim(role)),
                      .dtype = format.dtype});
      }
      token += tokens;
    }
  }

 private:
  std::byte* Row(int32_t page, PagePart part, int32_t token) const {
    return pool.data() + format.Offset(page, part) + token * format.row_bytes(part);
  }
};

}  // namespace attnd
