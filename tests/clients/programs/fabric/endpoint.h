// One endpoint of libfabric's tcp provider on the loopback interface, connected to one peer.

#include <errno.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#define CHECK(condition) check_at(__LINE__, #condition, (condition) ? NULL : "false")
#define FI(call) check_fabric(__LINE__, #call, (call))

static void check_at(int line, const char *text, const char *failure) {
    if (!failure) return;
    fprintf(stderr, "line %d: %s: %s\n", line, text, failure);
    exit(1);
}

static void check_fabric(int line, const char *text, ssize_t result) {
    check_at(line, text, result < 0 ? fi_strerror((int)-result) : NULL);
}

typedef struct {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *addresses;
    struct fid_cq *completions;
    struct fid_ep *ep;
    fi_addr_t peer;
    // A Unix socket of whole messages to the peer, for addresses and keys.
    int side_channel;
    size_t in_flight;
} endpoint;

// The provider serves the peer's reads and writes only during calls such as this.
static void progress(endpoint *self) {
    struct fi_cq_entry done[16];
    ssize_t count = fi_cq_sread(self->completions, done, 16, NULL, 1);
    if (count == -FI_EAGAIN || count == -FI_ETIMEDOUT || count == -FI_EINTR) return;
    if (count == -FI_EAVAIL) {
        struct fi_cq_err_entry failure = {0};
        FI(fi_cq_readerr(self->completions, &failure, 0));
        count = -failure.err;
    }
    FI(count);
    self->in_flight -= (size_t)count;
}

// Swaps a message with the peer, which makes it a barrier too.
static void swap(endpoint *self, const void *ours, void *theirs, size_t size) {
    CHECK(send(self->side_channel, ours, size, MSG_NOSIGNAL) == (ssize_t)size);
    ssize_t received;
    while ((received = recv(self->side_channel, theirs, size, MSG_DONTWAIT)) < 0 && errno == EAGAIN) {
        progress(self);
    }
    CHECK(received == (ssize_t)size);
}

static endpoint open_endpoint(int side_channel) {
    endpoint self = {.side_channel = side_channel};
    struct fi_info *hints = fi_allocinfo();
    CHECK(hints != NULL);
    hints->caps = FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->prov_name = strdup("tcp");
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    // A write completes when its bytes are in the peer's block.
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    FI(fi_getinfo(FI_VERSION(1, 9), "127.0.0.1", NULL, FI_SOURCE, hints, &self.info));
    fi_freeinfo(hints);

    struct fi_av_attr table = {.type = FI_AV_TABLE};
    struct fi_cq_attr queue = {.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_UNSPEC};
    FI(fi_fabric(self.info->fabric_attr, &self.fabric, NULL));
    FI(fi_domain(self.fabric, self.info, &self.domain, NULL));
    FI(fi_av_open(self.domain, &table, &self.addresses, NULL));
    FI(fi_cq_open(self.domain, &queue, &self.completions, NULL));
    FI(fi_endpoint(self.domain, self.info, &self.ep, NULL));
    FI(fi_ep_bind(self.ep, &self.addresses->fid, 0));
    FI(fi_ep_bind(self.ep, &self.completions->fid, FI_TRANSMIT | FI_RECV));
    FI(fi_enable(self.ep));

    char ours[FI_NAME_MAX] = {0}, theirs[FI_NAME_MAX];
    FI(fi_getname(&self.ep->fid, ours, &(size_t){sizeof ours}));
    swap(&self, ours, theirs, sizeof ours);
    CHECK(fi_av_insert(self.addresses, theirs, 1, &self.peer, 0, NULL) == 1);
    return self;
}

// The domain refuses to close while any region is registered.
static void close_endpoint(endpoint *self) {
    FI(fi_close(&self->ep->fid));
    FI(fi_close(&self->completions->fid));
    FI(fi_close(&self->addresses->fid));
    FI(fi_close(&self->domain->fid));
    FI(fi_close(&self->fabric->fid));
    fi_freeinfo(self->info);
}

// Starts a remote write or read. `progress` counts it off when it completes.
static void post(endpoint *self, bool is_write, void *local, size_t size, void *descriptor,
                 uint64_t remote, uint64_t key) {
    for (;;) {
        ssize_t result =
            is_write ? fi_write(self->ep, local, size, descriptor, self->peer, remote, key, NULL)
                     : fi_read(self->ep, local, size, descriptor, self->peer, remote, key, NULL);
        if (result != -FI_EAGAIN) {
            FI(result);
            self->in_flight++;
            return;
        }
        progress(self);
    }
}
