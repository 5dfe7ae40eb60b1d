// The names and types of the Neuron runtime's API 2.0 that the back end uses.
#include <stddef.h>
#include <stdint.h>

typedef enum {
    NRT_SUCCESS = 0,
    NRT_INVALID = 2,
    NRT_RESOURCE = 4,
    NRT_HW_ERROR = 6,
    NRT_FAIL_HOST_MEM_ALLOC = 11,
    NRT_UNINITIALIZED = 13,
    NRT_CLOSED = 14,
    NRT_EXEC_UNIT_UNRECOVERABLE = 101,
} NRT_STATUS;
typedef enum { NRT_FRAMEWORK_TYPE_INVALID, NRT_FRAMEWORK_TYPE_NO_FW } nrt_framework_type_t;
typedef enum { NRT_TENSOR_PLACEMENT_DEVICE, NRT_TENSOR_PLACEMENT_HOST } nrt_tensor_placement_t;
typedef struct nrt_tensor nrt_tensor_t;
typedef struct {
    size_t bytes_used;
    size_t bytes_limit;
} nrt_vnc_memory_stats_t;

NRT_STATUS nrt_init(nrt_framework_type_t, const char *, const char *);
NRT_STATUS nrt_get_visible_vnc_count(uint32_t *);
NRT_STATUS nrt_get_visible_nc_count(uint32_t *);
NRT_STATUS nrt_get_vnc_memory_stats(uint32_t, nrt_vnc_memory_stats_t *, size_t, size_t *);
NRT_STATUS nrt_tensor_allocate(nrt_tensor_placement_t, int, size_t, const char *, nrt_tensor_t **);
void nrt_tensor_free(nrt_tensor_t **);
void *nrt_tensor_get_va(const nrt_tensor_t *);
NRT_STATUS nrt_tensor_read(const nrt_tensor_t *, void *, size_t, size_t);
NRT_STATUS nrt_tensor_write(nrt_tensor_t *, const void *, size_t, size_t);
NRT_STATUS nrt_tensor_memset(nrt_tensor_t *, uint64_t, int, size_t);
NRT_STATUS nrt_get_dmabuf_fd(uint64_t, uint64_t, int *);
NRT_STATUS nrt_tensor_copy(const nrt_tensor_t *, size_t, nrt_tensor_t *, size_t, size_t);
