// The paths of `umfCtl*`: the logger, wildcards and defaults.
#include "common.h"

static void logger(void) {
    char output[64] = "", prefix[32];
    const char *nodes[] = {"level", "flush_level", "pid", "timestamp", "nonsense"};
    for (int i = 0; i < 5; i++) {
        int value = 0, two = 2, one = 1, nine = 9;
        snprintf(prefix, sizeof prefix, "%s: ", nodes[i]), subject = prefix;
        SHOW("at first", umfCtlGet("umf.logger.{}", &value, sizeof value, nodes[i]) ? -1 : value);
        TRY(umfCtlGet("umf.logger.{}", &value, 0, nodes[i]));
        TRY(umfCtlSet("umf.logger.{}", &nine, sizeof nine, nodes[i]));
        TRY(umfCtlSet("umf.logger.{}", &two, 1, nodes[i]));
        TRY(umfCtlExec("umf.logger.{}", NULL, 0, nodes[i]));
        SHOW("after a write", umfCtlSet("umf.logger.{}", &one, sizeof one, nodes[i]) || umfCtlGet("umf.{}.{}", &value, sizeof value, "logger", nodes[i]) ? -1 : value);
    }
    subject = "output: ";
    CALL(umfCtlGet("umf.logger.output", output, sizeof output));
    SHOW(output, umfCtlGet("umf.logger.output", output, 3));
    CALL(umfCtlSet("umf.logger.output", "/absent/log", 12));
    CALL(umfCtlSet("umf.logger.output", NULL, 0));
    CALL(umfCtlSet("umf.logger.output", "/dev/null", 10));
    CALL(umfCtlGet("umf.logger.output", output, sizeof output));
    SHOW(output, 1);
}

void controls(void) {
    umf_memory_pool_handle_t pool;
    umf_disjoint_pool_params_handle_t params;
    size_t value = 9;
    subject = "paths: ";
    CALL(umfCtlSet("umf.pool.default.nameless", &value, sizeof value));
    CALL(umfCtlSet("umf.pool.default", &value, sizeof value));
    CALL(umfCtlSet("umf.pool.default.{}.params.capacity", &value, sizeof value, "other"));
    CALL(umfCtlGet("umf.pool.default.absent.node", &value, sizeof value));
    TRY(umfCtlGet(NULL, &value, sizeof value));
    TRY(umfCtlGet("", &value, sizeof value));
    TRY(umfCtlGet("umf.logger", &value, sizeof value));
    TRY(umfCtlSet("umf.pool.default.disjoint.params.capacity", NULL, 0));
    OK(umfDisjointPoolParamsCreate(&params));
    OK(umfDisjointPoolParamsSetTrace(params, 2));
    OK(umfPoolCreate(umfDisjointPoolOps(), user_provider(), params, 0, &pool));
    OK(!umfPoolMalloc(pool, 100));
    CALL(umfCtlGet("umf.pool.by_handle.{}.params.{}", &value, sizeof value, pool, "capacity") ?: value);
    CALL(umfCtlGet("umf.pool.by_handle.{}.{}.{}", &value, sizeof value, pool, "stats", "used_memory") ?: value);
    CALL(umfCtlGet("umf.pool.by_handle.{}.buckets.{}.stats.{}", &value, sizeof value, pool, (size_t)0, "alloc_num") ?: value);
    CALL(umfCtlGet("umf.pool.by_name.{}.{}.stats.{}", &value, sizeof value, "disjoint", (size_t)0, "alloc_count") ?: value);
    CALL(umfCtlGet("umf.pool.by_handle.{}.stats.{}", &value, sizeof value, pool, "nonsense"));
    logger();
}
