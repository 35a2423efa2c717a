// Tells TSan what a packaged gRPC promises and it can't see: what a thread did before it started an
// operation is visible to the thread that takes this operation's tag from a completion queue,
// and to the thread that frees a slice which it sent. The holders of a slice also drop it in turn.
// No other order is claimed. The dynamic linker prefers these functions to libgrpc's own.
#include <dlfcn.h>
#include <grpc/grpc.h>
#include <grpc/slice.h>
#include <sanitizer/tsan_interface.h>

#include <memory>
#include <string>

namespace {

template <typename Function>
Function* Real(Function& /*stand_in*/, const char* symbol) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, symbol));
}

}  // namespace

// Every operation starts with this function of gRPC's, which no header declares.
bool grpc_cq_begin_op(grpc_completion_queue* queue, void* tag) {
  static auto* const real =
      Real(grpc_cq_begin_op, "_Z16grpc_cq_begin_opP21grpc_completion_queuePv");
  if (tag != nullptr) __tsan_release(tag);
  return real(queue, tag);
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* queue, gpr_timespec deadline,
                                      void* reserved) {
  static auto* const real = Real(grpc_completion_queue_next, "grpc_completion_queue_next");
  const grpc_event event = real(queue, deadline, reserved);
  if (event.type == GRPC_OP_COMPLETE && event.tag != nullptr) __tsan_acquire(event.tag);
  return event;
}

grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  static auto* const real = Real(grpc_call_start_batch, "grpc_call_start_batch");
  for (size_t i = 0; i < nops; ++i) {
    if (ops[i].op != GRPC_OP_SEND_MESSAGE) continue;
    grpc_slice_buffer& sent = ops[i].data.send_message.send_message->data.raw.slice_buffer;
    for (size_t n = 0; n < sent.count; ++n) __tsan_release(GRPC_SLICE_START_PTR(sent.slices[n]));
  }
  return real(call, ops, nops, tag, reserved);
}

grpc_slice grpc_slice_new_with_user_data(void* p, size_t len, void (*destroy)(void*),
                                         void* user_data) {
  static auto* const real = Real(grpc_slice_new_with_user_data, "grpc_slice_new_with_user_data");
  struct Owner {
    void* bytes;
    void (*destroy)(void*);
    void* user_data;
  };
  auto* const owner = new Owner{p, destroy, user_data};
  __tsan_release(owner);
  const auto free = [](void* held) {
    __tsan_acquire(held);
    const std::unique_ptr<Owner> last(static_cast<Owner*>(held));
    __tsan_acquire(last->bytes);
    last->destroy(last->user_data);
  };
  return real(p, len, free, owner);
}

// The calls of one connection share its read buffers, and the last one to drop a buffer frees it.
// gRPC's count of references both releases and acquires.
void grpc_slice_unref(grpc_slice slice) {
  static auto* const real = Real(grpc_slice_unref, "grpc_slice_unref");
  constexpr uintptr_t kOfAStaticSlice = 1;
  if (reinterpret_cast<uintptr_t>(slice.refcount) > kOfAStaticSlice) {
    __tsan_release(slice.refcount);
    __tsan_acquire(slice.refcount);
  }
  real(slice);
}

// libgrpc reads a channel's immutable arguments on any of its threads, with this program's
// instrumented std::string. This stands in for grpc_core::ChannelArgs::ToString(), which does that.
#define ATTND_ARGUMENTS_TO_STRING "_ZNK9grpc_core11ChannelArgs8ToStringB5cxx11Ev"
extern "C" void AnnotateIgnoreReadsBegin(const char* file, int line);
extern "C" void AnnotateIgnoreReadsEnd(const char* file, int line);
std::string ArgumentsToString(const void* arguments) asm(ATTND_ARGUMENTS_TO_STRING);
std::string ArgumentsToString(const void* arguments) {
  static auto* const real = Real(ArgumentsToString, ATTND_ARGUMENTS_TO_STRING);
  AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
  std::string text = real(arguments);
  AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
  return text;
}

// These libraries order their own calls of free(), memcpy() and the like with atomics that TSan
// can't see. Only those calls are ignored, and one inline function of gRPC's client, which reads
// the status text that the library received on another thread. No access by our code is.
extern "C" const char* __tsan_default_suppressions() {
  return "race:CallOpClientRecvStatus::FinishOp\n"
         "called_from_lib:libgrpc.so\n"
         "called_from_lib:libgrpc++.so\n"
         "called_from_lib:libgpr.so\n"
         "called_from_lib:libupb.so\n"
         "called_from_lib:libssl.so\n"
         "called_from_lib:libcrypto.so\n"
         "called_from_lib:libabsl_cord.so\n"
         "called_from_lib:libabsl_cord_internal.so\n"
         "called_from_lib:libabsl_graphcycles_internal.so\n"
         "called_from_lib:libabsl_malloc_internal.so\n"
         "called_from_lib:libabsl_random_internal_pool_urbg.so\n"
         "called_from_lib:libabsl_status.so\n"
         "called_from_lib:libabsl_strings.so\n"
         "called_from_lib:libabsl_time.so\n"
         "called_from_lib:libabsl_time_zone.so\n"
         "called_from_lib:libabsl_synchronization.so\n";
}
