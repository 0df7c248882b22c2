// XLA handlers that make the launches of the calls that they know, and pass every other call on to Python's.
// shortcut.py mirrors the structures.

#include <xla/ffi/api/c_api.h>

namespace {

struct alignas(64) TensorMap { int64_t opaque[16]; };
struct MapPlace { int64_t buffer, offset; };

struct Call {
  uint64_t key;
  void* context;
  const char* name;
  void* function;
  struct { unsigned grid[3], block[3], shared_bytes; } configuration;
  unsigned buffer_count, size_count, map_count;
  const int64_t* sizes;
  const int64_t* encoded_maps;
  const MapPlace* map_places;
  const Call* next;  // in its bucket
};

struct Links {
  int (*current_context)(void** context);
  int (*launch_kernel)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                       unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** parameters,
                       void** extra);
  int (*replace_address)(TensorMap* map, int64_t address);
  XLA_FFI_Handler *in_python, *capturable_in_python;
  XLA_FFI_Error* (*report_failure)(XLA_FFI_CallFrame* frame, const char* name, int status);
};

// Calls are never removed, so reading needs no lock.
constexpr unsigned kBuckets = 1 << 14;
const Call* buckets[kBuckets];
Links links;

const Call* find(const XLA_FFI_CallFrame* frame) {
  void* context;
  // A frame with an extension is a question about the handler, and has no attributes.
  if (frame->extension_start || links.current_context(&context) != 0) return nullptr;
  const auto* first_attribute = static_cast<const XLA_FFI_Scalar*>(frame->attrs.attrs[0]);
  const uint64_t key = *static_cast<const uint64_t*>(first_attribute->value);
  const Call* call = __atomic_load_n(&buckets[key % kBuckets], __ATOMIC_ACQUIRE);
  while (call && (call->key != key || call->context != context)) call = call->next;
  return call;
}

int64_t address_of(const void* buffer) {
  return reinterpret_cast<int64_t>(static_cast<const XLA_FFI_Buffer*>(buffer)->data);
}

int enqueue(const Call& call, const XLA_FFI_CallFrame* frame, void* stream) {
  int64_t words[call.buffer_count + call.size_count];
  int64_t* word = words;
  for (int64_t i = 0; i < frame->args.size; ++i) *word++ = address_of(frame->args.args[i]);
  for (int64_t i = 0; i < call.buffer_count - frame->args.size; ++i) *word++ = address_of(frame->rets.rets[i]);
  for (unsigned i = 0; i < call.size_count; ++i) *word++ = call.sizes[i];
  TensorMap maps[call.map_count + 1];
  for (unsigned i = 0; i < call.map_count; ++i) {
    for (int j = 0; j < 16; ++j) maps[i].opaque[j] = call.encoded_maps[16 * i + j];
    if (int status = links.replace_address(&maps[i], words[call.map_places[i].buffer] + call.map_places[i].offset)) return status;
  }
  void* parameters[] = {words, maps};
  const auto& [grid, block, shared_bytes] = call.configuration;
  return links.launch_kernel(call.function, grid[0], grid[1], grid[2], block[0], block[1], block[2], shared_bytes,
                             stream, parameters, nullptr);
}

XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame, XLA_FFI_Handler* in_python) {
  const Call* call = find(frame);
  if (!call) return in_python(frame);
  XLA_FFI_Stream_Get_Args query = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame->ctx, nullptr};
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_Stream_Get(&query)) return error;
  if (int status = enqueue(*call, frame, query.stream)) return links.report_failure(frame, call->name, status);
  return nullptr;
}

}  // namespace

extern "C" {

void fusetrace_link(const Links* given) { links = *given; }

// One thread at a time may add. The call must stay where it is.
void fusetrace_add(Call* call) {
  const Call** bucket = &buckets[call->key % kBuckets];
  call->next = *bucket;
  __atomic_store_n(bucket, call, __ATOMIC_RELEASE);
}

// These differ only in what their Python handlers tell XLA when it asks whether it may capture their calls.
XLA_FFI_Error* fusetrace_handle(XLA_FFI_CallFrame* frame) { return handle(frame, links.in_python); }
XLA_FFI_Error* fusetrace_handle_capturable(XLA_FFI_CallFrame* frame) { return handle(frame, links.capturable_in_python); }

}  // extern "C"
