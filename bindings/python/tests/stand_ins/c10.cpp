// Calls an allocator's hooks from C++ and catches what they throw, as PyTorch does.

#include <cstddef>
#include <exception>
#include <string>

template <class Call>
static const char *error_of(Call call) {
    static thread_local std::string message;
    try {
        call();
        return nullptr;
    } catch (const std::exception &error) {
        return (message = error.what()).c_str();
    }
}

extern "C" {

const char *call_alloc(void *(*hook)(size_t, int, void *), size_t size, int device, void *stream,
                       void **ptr) {
    return error_of([&] { *ptr = hook(size, device, stream); });
}

const char *call_free(void (*hook)(void *, size_t, int, void *), void *ptr, size_t size, int device,
                      void *stream) {
    return error_of([&] { hook(ptr, size, device, stream); });
}

const char *call_record(void (*hook)(void *, void *), void *ptr, void *stream) {
    return error_of([&] { hook(ptr, stream); });
}

const char *call_plain(void (*hook)()) { return error_of(hook); }
}
