// A Kernel holds the entry points of the SIMD code, which is compiled for each instruction set.
#pragma once

#include "kernels/cpu/amx/tile_unit.h"
#include "kernels/cpu/backward/task.h"
#include "kernels/cpu/task.h"

namespace attnd::cpu {

struct Kernel {
  const char* instruction_set;
  // Whether the functions below multiply bfloat16 on their `unit`, which may always be null.
  bool can_use_tile_unit;
  // Computes one forward task. `memory` starts on a cache line and is laid out by Workspace.
  void (*attend)(const Task& task, const TileUnit* unit, float* memory);
  // Combines the partial results of all splits into out and lse. `first` is the first split, and
  // the results of the others follow its own in memory.
  void (*merge)(const Task& first);
  // Writes dk and dv at the task's keys, and adds to dq. `memory` is laid out by BackwardWorkspace.
  void (*differentiate)(const BackwardTask& task, const TileUnit* unit, float* memory);
  // Writes dq and dsinks of the task's KV head, once all of its keys are done.
  void (*finish_rows)(const BackwardTask& task);
  // Adds to the sums of the bias's gradient, after `differentiate` and in the same kind of memory.
  void (*sum_bias_gradient)(const BiasTask& task, const TileUnit* unit, float* memory);
};

// Returns the kernel for the widest instruction set that this CPU has.
Kernel BestKernel();

}  // namespace attnd::cpu
