/* The C interface to attnd's kernels, in libattnd_kernels.so. docs/reference/c-interface.md lists
 * the names of the tensors and the options.
 *
 * A program opens a device, makes a plan for each form of call, and runs that plan on any tensors
 * of that form. The results have the same bits as a server's, on the same build and device model.
 *
 * The interface is stable: no function or struct here will change. A new tensor or option is a new
 * name, which an older library refuses.
 *
 * Every function is thread-safe. One that returns an int returns 0, or else a status code of gRPC,
 * such as 3 for INVALID_ARGUMENT. */
#ifndef ATTND_KERNELS_H_
#define ATTND_KERNELS_H_

/* NOLINTBEGIN: this is C. */
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct attnd_device attnd_device;
typedef struct attnd_plan attnd_plan;

/* An attnd_tensor describes an input or an output, without its address. */
typedef struct attnd_tensor {
  const char* name;  /* Such as "q". */
  const char* dtype; /* Such as "bfloat16". */
  int64_t rank;      /* From 0 to 4. */
  int64_t shape[4];
  int64_t strides[4]; /* These count elements. */
} attnd_tensor;

/* An attnd_option has `count` values. Either pointer gives them, and the other is null. */
typedef struct attnd_option {
  const char* name; /* Such as "causal". */
  int64_t count;
  const int64_t* integers;
  const double* reals;
} attnd_option;

/* Says why this thread's last failure happened. The text lasts until its next failure. */
const char* attnd_error(void);

/* Opens "cpu" with `number` threads, where 0 stands for all CPUs. Or opens "cuda" or
 * "cuda_portable", which uses no kernel of Hopper's own, on the GPU with that number. */
int attnd_open(const char* kind, int64_t number, attnd_device** device);

/* The device must outlive its plans, their queued work, and the CUDA graphs that hold any. */
void attnd_close(attnd_device* device);

/* Checks a call, and works out all that doesn't depend on its addresses. With a tensor "dout", the
 * call is a backward pass. The plan keeps none of the arguments but the device. */
int attnd_plan_create(attnd_device* device, const attnd_tensor* tensors, int64_t tensor_count,
                      const attnd_option* options, int64_t option_count, attnd_plan** plan);

/* Queued work and CUDA graphs don't need the plan. */
void attnd_plan_destroy(attnd_plan* plan);

/* Gives the scratch memory that a run on `data` needs. With a null `data`, the answer holds for
 * any tensors that are aligned to 16 bytes, unless k and v are one tensor or lie in pages. */
int attnd_scratch_bytes(const attnd_plan* plan, void* const* data, int64_t* bytes);

/* Runs the plan. data[i] is the address of the plan's tensors[i]. The scratch lies on the device
 * too, may hold anything, and is in use until the work is done. If it is too small, nothing runs
 * and the status is 11, OUT_OF_RANGE. `seed` is that of dropout.
 *
 * On the CPU, this returns when the work is done. On a GPU, it makes the device current, queues the
 * work on `stream`, which is a cudaStream_t, and never waits. A CUDA graph may capture the run, and
 * then keeps its seed. */
int attnd_run(const attnd_plan* plan, void* const* data, void* scratch, int64_t scratch_bytes,
              void* stream, uint64_t seed);

/* Takes a copy in the host's memory of the tensor "refused_indices", made after a run with key
 * indices. Fails if an index named no key, and the run's results are then void. */
int attnd_check_indices(const attnd_plan* plan, const int32_t* refused_indices);

/* Computes a backward plan's gradients slowly, in float64 and from the whole score matrix, for
 * tests to compare with. The plan must be for the CPU and for dense tensors. data[i] has room for
 * doubles where tensors[i] is a gradient that the plan writes. */
int attnd_run_reference(const attnd_plan* plan, void* const* data, uint64_t seed);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND */

#endif /* ATTND_KERNELS_H_ */
