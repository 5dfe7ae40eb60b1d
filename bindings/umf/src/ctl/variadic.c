// All that touches a `va_list`, which stable Rust cannot. query.rs declares the other side.
#include <stdarg.h>
#include <stddef.h>

struct query {
    int source;
    int kind;
    void *value;
    size_t size;
    va_list *wildcards;
};

typedef int ctl_entry(void *state, int source, const char *path, void *value, size_t size, int kind,
                      va_list wildcards);

int usmpool_umf_query(const char *path, const struct query *query);
int usmpool_umf_builtin_query(void *pool, const char *path, const struct query *query);

enum { FROM_PROGRAM = 1 };

#define EXPORT(name, kind)                                                   \
    int name(const char *path, void *value, size_t size, ...) {              \
        va_list wildcards;                                                   \
        va_start(wildcards, size);                                           \
        struct query query = {FROM_PROGRAM, kind, value, size, &wildcards};  \
        int status = usmpool_umf_query(path, &query);                        \
        va_end(wildcards);                                                   \
        return status;                                                       \
    }

EXPORT(umfCtlGet, 0)
EXPORT(umfCtlSet, 1)
EXPORT(umfCtlExec, 2)

// The `ext_ctl` entry of the built-in pools' tables.
int usmpool_umf_builtin_ctl(void *pool, int source, const char *path, void *value, size_t size,
                            int kind, va_list given) {
    va_list wildcards;
    va_copy(wildcards, given);
    struct query query = {source, kind, value, size, &wildcards};
    int status = usmpool_umf_builtin_query(pool, path, &query);
    va_end(wildcards);
    return status;
}

void *usmpool_umf_next_pointer(va_list *wildcards) { return va_arg(*wildcards, void *); }

// The pointer after `skipped` others. It takes none of them.
void *usmpool_umf_peek_pointer(va_list *wildcards, size_t skipped) {
    va_list rest;
    va_copy(rest, *wildcards);
    void *pointer = va_arg(rest, void *);
    while (skipped--) pointer = va_arg(rest, void *);
    va_end(rest);
    return pointer;
}

size_t usmpool_umf_next_size(va_list *wildcards) { return va_arg(*wildcards, size_t); }

// Calls an `ext_ctl` entry with the wildcards that are left. It is variadic to have an empty list
// for a query without any.
int usmpool_umf_forward(ctl_entry *entry, void *state, const char *path, const struct query *query,
                        ...) {
    va_list rest;
    if (query->wildcards) {
        va_copy(rest, *query->wildcards);
    } else {
        va_start(rest, query);
    }
    int status = entry(state, query->source, path, query->value, query->size, query->kind, rest);
    va_end(rest);
    return status;
}
