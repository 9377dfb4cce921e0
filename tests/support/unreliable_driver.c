// A Vulkan driver that forwards to the one named by REAL_DRIVER, and fails while DRIVER_FAULT is set:
// "lost" reports a lost device, as after a watchdog's reset; "dropped" skips the work, and reports success.
// It declares the little of Vulkan that it touches, so that it builds with no headers of Vulkan's.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICE_LOST = -4, NEWEST_INTERFACE = 6 };

typedef void *(*Finder)(void *owner, const char *name);
typedef struct {
  int32_t type;
  const void *next;
  uint32_t waits;
  const void *semaphores, *stages;
  uint32_t command_buffers;
  const void *commands;
  uint32_t signals;
  const void *signalled;
} Batch;

static Finder real_device_finder;
static int32_t (*real_submit)(void *, uint32_t, Batch *, void *);
static int32_t (*real_fence_status)(void *, void *);
static int32_t (*real_counter)(void *, void *, uint64_t *);

static int has_fault(const char *kind) {
  const char *fault = getenv("DRIVER_FAULT");
  return fault && strcmp(fault, kind) == 0;
}

static void *real(const char *name) {
  return dlsym(dlopen(getenv("REAL_DRIVER"), RTLD_LAZY), name);
}

static int32_t submit(void *queue, uint32_t count, Batch *batches, void *fence) {
  for (uint32_t index = 0; index < count && has_fault("dropped"); index++) {
    batches[index].command_buffers = 0;
  }
  return has_fault("lost") ? DEVICE_LOST : real_submit(queue, count, batches, fence);
}

static int32_t fence_status(void *device, void *fence) {
  return has_fault("lost") ? DEVICE_LOST : real_fence_status(device, fence);
}

static int32_t counter(void *device, void *semaphore, uint64_t *value) {
  return has_fault("lost") ? DEVICE_LOST : real_counter(device, semaphore, value);
}

static void *find_for_device(void *device, const char *name) {
  void *found = real_device_finder(device, name);
  if (found && strcmp(name, "vkQueueSubmit") == 0) return real_submit = found, submit;
  if (found && strcmp(name, "vkGetFenceStatus") == 0) return real_fence_status = found, fence_status;
  if (found && strcmp(name, "vkGetSemaphoreCounterValue") == 0) return real_counter = found, counter;
  return found;
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
  void *found = ((Finder)real("vk_icdGetInstanceProcAddr"))(instance, name);
  if (found && strcmp(name, "vkGetDeviceProcAddr") == 0) return real_device_finder = found, find_for_device;
  return found;
}

int32_t vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
  *version = *version < NEWEST_INTERFACE ? *version : NEWEST_INTERFACE;
  return ((int32_t (*)(uint32_t *))real(__func__))(version);
}

void *vk_icdGetPhysicalDeviceProcAddr(void *instance, const char *name) {
  return ((Finder)real(__func__))(instance, name);
}
