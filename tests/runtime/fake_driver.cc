// A stand-in for libcuda.so.1, so that the real cuda-bindings can be driven with no GPU.
// GPU 0 is an H100, GPU 1 an A100, GPU 2 a T4, and GPU 3 a slice of an H100. The numbers are those of cuda.h.

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

namespace {

enum { kSuccess, kInvalidValue, kInvalidImage = 200, kInvalidContext, kInvalidHandle = 400, kNotFound = 500 };
enum { kNotReady = 600 };
enum { kMaxDynamicShared = 8, kNonPortableCluster = 14, kSharedOptIn = 97 };

struct Gpu { const char* name; std::map<int, int> attributes; int largest_cluster; };
Gpu gpus[] = {
    {"NVIDIA H100 80GB HBM3", {{1, 1024}, {13, 1980000}, {16, 132}, {36, 2619000}, {37, 5120}, {38, 50 << 20},
                               {39, 2048}, {75, 9}, {76, 0}, {82, 65536}, {97, 232448}, {120, 1}}, 8},
    {"NVIDIA A100-SXM4-80GB", {{1, 1024}, {13, 1410000}, {16, 108}, {36, 1593000}, {37, 5120}, {38, 40 << 20},
                               {39, 2048}, {75, 8}, {76, 0}, {82, 65536}, {97, 166912}, {120, 0}}},
    {"Tesla T4", {{75, 7}, {76, 5}}},
    {"NVIDIA H100 MIG 1g.10gb", {{1, 1024}, {13, 1980000}, {16, 16}, {36, 2619000}, {37, 640}, {38, 6 << 20},
                                 {39, 2048}, {75, 9}, {76, 0}, {82, 65536}, {97, 232448}, {120, 1}}, 2},
};

struct Function { Gpu* context; int max_shared = 48 << 10, non_portable = 0; };

thread_local std::vector<Gpu*> contexts;
Gpu* current() { return contexts.empty() ? nullptr : contexts.back(); }

std::string journal;

// Notes work that is given to a stream, which the stand-in does at once.
int enqueue(const char* what, void* stream) {
  journal += std::string(what) + ":" + std::to_string(long(stream)) + " ";
  return current() ? kSuccess : kInvalidContext;
}

}  // namespace

// Returns an error from the function that the test has named in `failing`.
#define MAY_FAIL if (!std::strcmp(failing, __func__)) return failure

extern "C" {

char failing[64];
int failure, driver_version = 13000, modules_loaded;
// Of the last launch: the grid, the block, shared bytes, the stream, and whether large clusters were allowed.
long launched[9];
// How many sizes the test's kernel has after its two buffers.
int size_count;
// If set, any kernel loads, and this runs it.
void (*run_kernel)(void* parameter);
int allocations, events, streams_are_busy, streams_are_capturing;

const char* take_journal() {
  static std::string taken;
  taken = std::exchange(journal, "");
  return taken.c_str();
}

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long, int*) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  return kSuccess;
}

int cuGetErrorString(int, const char** text) { *text = "the driver's words"; return kSuccess; }
int cuInit(unsigned) { MAY_FAIL; return kSuccess; }
int cuDriverGetVersion(int* version) { MAY_FAIL; *version = driver_version; return kSuccess; }
int cuDeviceGet(int* device, int ordinal) { MAY_FAIL; *device = ordinal; return kSuccess; }
int cuDeviceGetName(char* name, int size, int device) { std::snprintf(name, size, "%s", gpus[device].name); return 0; }
int cuDevicePrimaryCtxRetain(Gpu** context, int device) { MAY_FAIL; *context = gpus + device; return kSuccess; }
int cuCtxPushCurrent(Gpu* context) { MAY_FAIL; contexts.push_back(context); return kSuccess; }
int cuCtxPopCurrent(Gpu** context) { *context = current(); contexts.pop_back(); MAY_FAIL; return kSuccess; }
int cuCtxSetCurrent(Gpu* context) { (contexts.empty() ? contexts.emplace_back() : contexts.back()) = context; return 0; }
int cuCtxGetCurrent(Gpu** context) { MAY_FAIL; *context = current(); return kSuccess; }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  MAY_FAIL;
  if (!gpus[device].attributes.count(attribute)) return kInvalidValue;
  *value = gpus[device].attributes[attribute];
  return kSuccess;
}

// A module is its only function.
int cuModuleLoadData(Function** module, const char* image) {
  MAY_FAIL;
  if (!current()) return kInvalidContext;
  if (std::memcmp(image, "\177ELF", 4)) return kInvalidImage;
  *module = new Function{current()};
  ++modules_loaded;
  return kSuccess;
}

int cuModuleGetFunction(Function** function, Function* module, const char* name) {
  MAY_FAIL;
  *function = module;
  return run_kernel || !std::strcmp(name, "add_one") || !std::strcmp(name, "fusetrace_empty") ? kSuccess : kNotFound;
}

int cuOccupancyMaxPotentialClusterSize(int* size, Function* function, const void*) {
  MAY_FAIL;
  *size = function->context->largest_cluster;
  return function->context == current() ? kSuccess : kInvalidHandle;
}

int cuFuncGetAttribute(int* value, int attribute, Function* function) {
  MAY_FAIL;
  *value = function->max_shared;
  return attribute == kMaxDynamicShared ? kSuccess : kInvalidValue;
}

// No kernel here has a tensor map.
int cuTensorMapReplaceAddress(void*, void*) { return kInvalidValue; }

int cuFuncSetAttribute(Function* function, int attribute, int value) {
  MAY_FAIL;
  const int most_shared = function->context->attributes[kSharedOptIn];
  if (attribute == kNonPortableCluster) function->non_portable = value;
  else if (attribute == kMaxDynamicShared && value <= most_shared) function->max_shared = value;
  else return kInvalidValue;
  return kSuccess;
}

// Every kernel adds one and its sizes to the first float of its first buffer, and puts that in its second.
int cuLaunchKernel(Function* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared_bytes, void* stream, void** parameters, void** extra) {
  MAY_FAIL;
  if (function->context != current()) return kInvalidHandle;
  if (extra || int(shared_bytes) > function->max_shared) return kInvalidValue;
  const long launch[] = {gx, gy, gz, bx, by, bz, shared_bytes, long(stream), function->non_portable};
  std::memcpy(launched, launch, sizeof launched);
  enqueue("launch", stream);
  if (run_kernel) return run_kernel(parameters[0]), kSuccess;
  float** buffers = static_cast<float**>(parameters[0]);
  *buffers[1] = *buffers[0] + 1;
  for (int i = 0; i < size_count; ++i) *buffers[1] += long(buffers[2 + i]);
  return kSuccess;
}

int cuMemAlloc(void** address, size_t bytes) { MAY_FAIL; *address = std::malloc(bytes); ++allocations; return kSuccess; }
int cuMemFree(void* address) { std::free(address); --allocations; return current() ? kSuccess : kInvalidContext; }
// As if the process had 40 of the SMs.
int cuLaunchCooperativeKernel(Function* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                              unsigned bz, unsigned shared_bytes, void* stream, void** parameters) {
  const int kTooLarge = 720;
  return gx > 40 ? kTooLarge : cuLaunchKernel(function, gx, gy, gz, bx, by, bz, shared_bytes, stream, parameters, nullptr);
}

int cuMemcpyHtoDAsync(void* to, void* from, size_t n, void* on) { std::memcpy(to, from, n); return enqueue("upload", on); }
int cuMemcpyDtoDAsync(void* to, void* from, size_t n, void* on) { std::memcpy(to, from, n); return enqueue("copy", on); }

int cuMemsetD32Async(unsigned* to, unsigned word, size_t count, void* stream) {
  while (count--) *to++ = word;
  return enqueue("set", stream);
}

int cuStreamIsCapturing(void*, int* status) { *status = streams_are_capturing; return kSuccess; }
int cuStreamSynchronize(void* stream) { return enqueue("synchronize", stream); }
int cuStreamWaitEvent(void* stream, int* recorded, unsigned) { return *recorded ? enqueue("wait", stream) : kInvalidHandle; }
int cuEventCreate(int** recorded, unsigned) { *recorded = new int(0); ++events; return kSuccess; }
int cuEventRecord(int* recorded, void* stream) { *recorded = 1; return enqueue("record", stream); }
int cuEventQuery(int*) { MAY_FAIL; return streams_are_busy ? int(kNotReady) : kSuccess; }
int cuEventDestroy(int* recorded) { delete recorded; --events; return kSuccess; }

}  // extern "C"
