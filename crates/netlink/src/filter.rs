//! Classic BPF socket filters, by which the kernel drops notifications before they take up room.

use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_ADD, BPF_ALU, BPF_H, BPF_IND, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_LDX,
    BPF_MISC, BPF_RET, BPF_RSH, BPF_TAX, BPF_W, BPF_X, nlmsghdr, sock_filter,
};

/// A filter returns how many bytes of the datagram to keep.
const DROP: sock_filter = statement(BPF_RET | BPF_K, 0);
const KEEP: sock_filter = statement(BPF_RET | BPF_K, u32::MAX);

/// With 4 KiB pages, the kernel puts up to 67 of the shortest notifications about elements into one
/// datagram. Many more steps would exceed the 20 KiB that older kernels allow a filter.
const STEPS: usize = 68;

const fn statement(code: u32, k: u32) -> sock_filter {
    jump(code, k, 0, 0)
}

/// `jt` and `jf` are how many instructions to skip if the test is true or false.
const fn jump(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt,
        jf,
        k,
    }
}

/// Drops the datagrams whose `nlmsg_pid` is `port`, and leaves the others to `rest`.
pub fn drop_echoes(port: u32, rest: &[sock_filter]) -> Vec<sock_filter> {
    let head = [
        statement(
            BPF_LD | BPF_W | BPF_ABS,
            offset_of!(nlmsghdr, nlmsg_pid) as u32,
        ),
        // Classic BPF loads words as big-endian.
        jump(BPF_JMP | BPF_JEQ | BPF_K, port.to_be(), 0, 1),
        DROP,
    ];
    [&head, rest, &[KEEP]].concat()
}

/// Drops a datagram if each of its messages has one of `types`, and lacks `word` at `offset`.
///
/// One datagram may hold messages about several tables, so all of them are looked at. There are no
/// loops, so the step is repeated, with the message's start in the register X. A load past the end
/// drops the datagram. One that has too many messages, or a long one, is kept.
pub fn drop_all_without(types: [u16; 2], offset: usize, word: [u8; 4]) -> Vec<sock_filter> {
    let load = |size, offset: usize| statement(BPF_LD | size | BPF_IND, offset as u32);
    let if_equal = |k, jt, jf| jump(BPF_JMP | BPF_JEQ | BPF_K, k, jt, jf);
    let low_byte = 0xff_u32.to_be();
    let step = [
        load(BPF_H, offset_of!(nlmsghdr, nlmsg_type)),
        if_equal(types[0].to_be().into(), 1, 0),
        if_equal(types[1].to_be().into(), 0, 4),
        load(BPF_W, offset),
        if_equal(u32::from_be_bytes(word), 2, 0),
        load(BPF_W, offset_of!(nlmsghdr, nlmsg_len)),
        jump(BPF_JMP | BPF_JSET | BPF_K, !low_byte, 0, 1),
        KEEP,
        statement(BPF_ALU | BPF_RSH | BPF_K, low_byte.trailing_zeros()),
        statement(BPF_ALU | BPF_ADD | BPF_X, 0),
        statement(BPF_MISC | BPF_TAX, 0),
    ];
    [
        vec![statement(BPF_LDX | libc::BPF_IMM, 0)],
        step.repeat(STEPS),
    ]
    .concat()
}
