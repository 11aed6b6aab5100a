// The values that net-plugins/verbs takes from libibverbs' header.
#include <infiniband/verbs.h>

#define TAKE(type, name) const type name = IBV_##name

// No other struct that we take refers to this one.
typedef struct ibv_ece Ece;

TAKE(unsigned, ACCESS_LOCAL_WRITE);
TAKE(unsigned, ACCESS_REMOTE_WRITE);
TAKE(unsigned, ACCESS_REMOTE_READ);
TAKE(unsigned, ACCESS_RELAXED_ORDERING);
TAKE(unsigned, EVENT_DEVICE_FATAL);
TAKE(unsigned, EVENT_PORT_ACTIVE);
TAKE(unsigned, EVENT_PORT_ERR);
TAKE(unsigned, EVENT_LID_CHANGE);
TAKE(unsigned, EVENT_GID_CHANGE);
TAKE(unsigned, FORK_UNNEEDED);
TAKE(unsigned, PORT_ACTIVE);
TAKE(unsigned char, QPF_GRH_REQUIRED);
TAKE(unsigned, QPT_RC);
TAKE(unsigned, QPS_INIT);
TAKE(unsigned, QPS_RTR);
TAKE(unsigned, QPS_RTS);
TAKE(unsigned, QPS_ERR);
TAKE(int, QP_STATE);
TAKE(int, QP_ACCESS_FLAGS);
TAKE(int, QP_PKEY_INDEX);
TAKE(int, QP_PORT);
TAKE(int, QP_AV);
TAKE(int, QP_PATH_MTU);
TAKE(int, QP_TIMEOUT);
TAKE(int, QP_RETRY_CNT);
TAKE(int, QP_RNR_RETRY);
TAKE(int, QP_RQ_PSN);
TAKE(int, QP_MAX_QP_RD_ATOMIC);
TAKE(int, QP_MIN_RNR_TIMER);
TAKE(int, QP_SQ_PSN);
TAKE(int, QP_MAX_DEST_RD_ATOMIC);
TAKE(int, QP_DEST_QPN);
TAKE(unsigned, WR_RDMA_WRITE);
TAKE(unsigned, WR_RDMA_WRITE_WITH_IMM);
TAKE(unsigned, WR_SEND);
TAKE(unsigned, WR_RDMA_READ);
TAKE(unsigned, SEND_SIGNALED);
TAKE(unsigned, WC_SUCCESS);
TAKE(unsigned, WC_RECV_RDMA_WITH_IMM);
