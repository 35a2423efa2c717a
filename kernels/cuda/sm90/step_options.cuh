// StepOptions applies the options in one step of a Hopper consumer. It does half of the work before
// the consumer's wait for q k^T, and half after it.
#pragma once

#include <cstdint>

#include "kernels/cuda/sm90/block.cuh"
#include "kernels/cuda/tile/dropout.cuh"
#include "kernels/cuda/tile/scores.cuh"

namespace attnd::gpu::sm90 {

template <typename Block>
class StepOptions {
 public:
  using Task = typename Block::Task;
  static constexpr int kKeys = Block::Tiling::kKeys;

  // Does all that needs no scores, for the 16 slots from `slot` in the task's n-th step.
  ATTND_DEVICE StepOptions(Block& block, const Task& task, int slot, int n, Range unmasked_steps)
      : block_(block), task_(task), slot_(slot), n_(n) {
    const Step step = task.list[n];
    const uint32_t of_task = kGeneral ? task.needs : kMasked ? Needs::kMask : 0;
    needs_ = Needs::In(step, of_task, !unmasked_steps.contains(step.index));
    if (!(needs_ & Needs::kHiding)) return;
    visible_ = Visible(step);
    if constexpr (kSkipsStripes) {
      shown_ = visible_.ShownStripes();
      hidden_ = visible_.PartlyHiddenStripes();
    }
  }

  // A consumer calls this before a task's first step.
  ATTND_DEVICE static void Begin(Block& block, const Task& task, int slot) {
    if constexpr (kGeneral) {
      if (!(task.needs & Needs::kPairs)) return;
      block.BiasOf(slot).FindRows(task, slot);
      FetchBias(block, task, slot, 0);
    }
  }

  // Turns the products into scores, in the stripes that are shown.
  ATTND_DEVICE void Apply(Accumulator<kKeys>& scores) const {
    if constexpr (kSkipsStripes) {
      Change(scores);
      if (skips_stripes()) visible_.Apply(scores, shown_, hidden_);
    } else {
      ApplyToAll(scores);
    }
  }

  // Turns the products into scores in all stripes, shown or not.
  ATTND_DEVICE void ApplyToAll(Accumulator<kKeys>& scores) const {
    Change(scores);
    if (kSkipsStripes ? skips_stripes() : needs_ & Needs::kHiding) visible_.Apply(scores);
  }

  // Applies dropout to the weights that the softmax has made of the scores.
  ATTND_DEVICE void Drop(Operand<typename Block::T, kKeys>& weights) const {
    if constexpr (kGeneral) {
      if (needs_ & Needs::kDropout)
        TileDropout<kKeys>::OfSlots(task_, slot_, task_.KeyAt(n_)).Clear(weights);
    }
  }

  // A consumer calls this on its numerators, once a task's last P V is complete.
  ATTND_DEVICE static void End(const Task& task, Accumulator<Block::Tiling::kValueDim>& out) {
    if constexpr (kGeneral) {
      if (task.needs & Needs::kDropout) ScaleKeptWeights(task, out);
    }
  }

  // Returns whether Apply() may have left the stripes outside shown_stripes() as they were.
  ATTND_DEVICE bool skips_stripes() const { return hidden_ != 0; }
  ATTND_DEVICE uint32_t shown_stripes() const { return shown_; }

 private:
  using Options = TileOptions<Axes::kRowsByKeys, kKeys>;
  static constexpr bool kMasked = Block::kVariant == Variant::kMasked;
  static constexpr bool kGeneral = Block::kVariant == Variant::kGeneral;
  // Finding the stripes that a tile shows pays on a band's diagonal, but not at the end of padding.
  static constexpr bool kSkipsStripes = !kMasked;

  ATTND_DEVICE Visibility<kKeys> Visible(Step step) const {
    if constexpr (kMasked) {
      if (!(needs_ & Needs::kBand) && (task_.needs & Needs::kKeyMask)) {
        const ScoreView& mask = task_.segment.scoring.mask;
        return Visibility<kKeys>(static_cast<const uint8_t*>(mask.data) +
                                 task_.sequence * mask.batch_stride +
                                 task_.TileAt(step.index) * kKeys);
      }
    }
    return Options(task_, slot_, step).Visible(needs_);
  }

  // Starts to copy the bias of the n-th step, if there is such a step.
  ATTND_DEVICE static void FetchBias(Block& block, const Task& task, int slot, int n) {
    const int steps = task.own_steps[slot / kWarpgroupRows], kv_len = task.segment.kv_len;
    const Step step = task.list[n];
    const int key = task.TileAt(step.index) * kKeys;
    if (n < steps && step.reads_bias) block.BiasOf(slot).StartCopy(key, kv_len);
  }

  ATTND_DEVICE void Change(Accumulator<kKeys>& scores) const {
    if constexpr (kGeneral) {
      if (needs_ & Needs::kChanging) {
        const auto& bias = block_.BiasOf(slot_);
        if (needs_ & Needs::kPairs) bias.AwaitCopy();
        const auto tile = [&] { return Options(task_, slot_, task_.list[n_]); };
        Options::Change(task_, needs_, tile, bias, scores);
      }
      if (needs_ & Needs::kPairs) FetchBias(block_, task_, slot_, n_ + 1);
    }
  }

  Block& block_;
  const Task& task_;
  const int slot_, n_;
  uint32_t needs_;
  Visibility<kKeys> visible_ = {};
  uint32_t shown_ = kAllStripes, hidden_ = 0;
};

}  // namespace attnd::gpu::sm90
