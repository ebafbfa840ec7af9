//! From `netlink.h`.

// Message flags.
pub const NLM_F_REQUEST: u16 = 0x01;
pub const NLM_F_DUMP_INTR: u16 = 0x10;
pub const NLM_F_REPLACE: u16 = 0x100;
pub const NLM_F_EXCL: u16 = 0x200;
pub const NLM_F_DUMP: u16 = 0x300;
pub const NLM_F_CREATE: u16 = 0x400;
pub const NLM_F_APPEND: u16 = 0x800;

// Message types that all protocols have.
pub const NLMSG_ERROR: u16 = 2;
pub const NLMSG_DONE: u16 = 3;

// Attributes of an extended ACK.
pub const NLMSGERR_ATTR_MSG: u16 = 1;

// The bits of an attribute's type.
pub const NLA_TYPE_MASK: u16 = 0x3fff;
pub const NLA_F_NESTED: u16 = 0x8000;

// Alignment.
pub const NLA_ALIGNTO: usize = 4;
pub const NLMSG_ALIGNTO: usize = 4;
