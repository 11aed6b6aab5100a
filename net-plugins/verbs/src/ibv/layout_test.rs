//! Has a C compiler compare our declarations with the system's `verbs.h`.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use super::abi::{self, *};

fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

/// A field's path in C follows `=` where it differs.
macro_rules! fields {
    ($claims:ident, $ours:ty, $theirs:literal: $($field:ident $(= $path:literal)?),*) => {$(
        let path = [$($path,)? stringify!($field)][0];
        let (offset, size) = (offset_of!($ours, $field), size_of_field(|it: &$ours| &it.$field));
        $claims.push(format!("offsetof(struct {}, {path}) == {offset}", $theirs));
        $claims.push(format!("sizeof(((struct {}*)0)->{path}) == {size}", $theirs));
    )*};
}

macro_rules! constants {
    ($($name:ident)*) => {
        vec![$(format!("IBV_{} == {}", stringify!($name), abi::$name)),*]
    };
}

#[test]
#[ignore = "needs verbs.h: make verbs-test"]
fn declarations_match_the_header() {
    let mut claims = constants!(
        ACCESS_LOCAL_WRITE ACCESS_REMOTE_WRITE ACCESS_REMOTE_READ ACCESS_RELAXED_ORDERING
        EVENT_DEVICE_FATAL EVENT_PORT_ACTIVE EVENT_PORT_ERR EVENT_LID_CHANGE EVENT_GID_CHANGE
        PORT_ACTIVE QPF_GRH_REQUIRED QPT_RC QPS_INIT QPS_RTR QPS_RTS QPS_ERR QP_STATE
        QP_ACCESS_FLAGS QP_PKEY_INDEX QP_PORT QP_AV QP_PATH_MTU QP_TIMEOUT QP_RETRY_CNT
        QP_RNR_RETRY QP_RQ_PSN QP_MAX_QP_RD_ATOMIC QP_MIN_RNR_TIMER QP_SQ_PSN
        QP_MAX_DEST_RD_ATOMIC QP_DEST_QPN WR_RDMA_WRITE_WITH_IMM WR_SEND WR_RDMA_READ
        SEND_SIGNALED WC_SUCCESS WC_RECV_RDMA_WITH_IMM FORK_UNNEEDED
    );
    fields!(claims, Context, "ibv_context": poll_cq = "ops.poll_cq", post_send = "ops.post_send",
        post_recv = "ops.post_recv", async_fd);
    fields!(claims, Qp, "ibv_qp": qp_num);
    fields!(claims, Mr, "ibv_mr": lkey, rkey);
    fields!(claims, PortAttr, "ibv_port_attr": state, active_mtu, max_msg_sz, lid, flags);
    fields!(claims, AsyncEvent, "ibv_async_event": port_num = "element.port_num", event_type);
    fields!(claims, QpCap, "ibv_qp_cap": max_send_wr, max_recv_wr, max_send_sge, max_recv_sge,
        max_inline_data);
    fields!(claims, QpInitAttr, "ibv_qp_init_attr": qp_context, send_cq, recv_cq, srq, cap,
        qp_type, sq_sig_all);
    fields!(claims, GlobalRoute, "ibv_global_route": dgid, flow_label, sgid_index, hop_limit,
        traffic_class);
    fields!(claims, AhAttr, "ibv_ah_attr": grh, dlid, sl, is_global, port_num);
    fields!(claims, QpAttr, "ibv_qp_attr": qp_state, path_mtu, rq_psn, sq_psn, dest_qp_num,
        qp_access_flags, ah_attr, pkey_index, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer,
        port_num, timeout, retry_cnt, rnr_retry);
    fields!(claims, Sge, "ibv_sge": addr, length, lkey);
    fields!(claims, SendWr, "ibv_send_wr": wr_id, next, sg_list, num_sge, opcode, send_flags,
        imm_data, remote_addr = "wr.rdma.remote_addr", rkey = "wr.rdma.rkey");
    fields!(claims, RecvWr, "ibv_recv_wr": wr_id, next, sg_list, num_sge);
    fields!(claims, Wc, "ibv_wc": wr_id, status, opcode, vendor_err, byte_len, imm_data);
    // What we allocate and the library fills or reads.
    for (name, size) in [
        ("port_attr", size_of::<PortAttr>()),
        ("async_event", size_of::<AsyncEvent>()),
        ("qp_init_attr", size_of::<QpInitAttr>()),
        ("qp_attr", size_of::<QpAttr>()),
        ("send_wr", size_of::<SendWr>()),
        ("recv_wr", size_of::<RecvWr>()),
        ("wc", size_of::<Wc>()),
    ] {
        claims.push(format!("sizeof(struct ibv_{name}) <= {size}"));
    }

    let mut compiler = Command::new("cc")
        .args(["-x", "c", "-fsyntax-only", "-include", "infiniband/verbs.h", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    for claim in claims {
        let source = compiler.stdin.as_mut().unwrap();
        writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    }
    assert!(compiler.wait().unwrap().success());
}
