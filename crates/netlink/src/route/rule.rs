//! Policy routing rules, which choose a routing table.

use ipnet::IpNet;
use rustix::io::Errno;

use super::routing::Routing;
use crate::error::allowing;
use crate::message::{Message, Writer};
use crate::uapi::netlink::*;
use crate::uapi::rtnetlink::*;
use crate::uapi::structs::fib_rule_hdr;
use crate::{Error, Family};

/// Packets from `source` are looked up in `table` first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SourceRule {
    pub priority: u32,
    pub source: IpNet,
    pub table: u32,
    pub protocol: u8,
}

fn parse(message: Message) -> Option<SourceRule> {
    let (header, attributes) = message.split::<fib_rule_hdr>()?;
    Some(SourceRule {
        priority: attributes.u32(FRA_PRIORITY)?,
        source: IpNet::new(attributes.address(FRA_SRC)?, header.src_len).ok()?,
        table: attributes.u32(FRA_TABLE)?,
        protocol: attributes.u8(FRA_PROTOCOL)?,
    })
}

impl SourceRule {
    fn request(&self, kind: u16, flags: u16) -> Writer {
        let header = fib_rule_hdr {
            family: Family::of(self.source.addr()) as u8,
            src_len: self.source.prefix_len(),
            action: FR_ACT_TO_TBL,
            ..Default::default()
        };
        Writer::request(kind, flags, header, |w| {
            w.address(FRA_SRC, self.source.network())
                .u32(FRA_PRIORITY, self.priority)
                .u32(FRA_TABLE, self.table)
                .u8(FRA_PROTOCOL, self.protocol);
        })
    }
}

impl Routing {
    /// A kernel without policy routing has none.
    pub fn source_rules(&mut self) -> Result<Vec<SourceRule>, Error> {
        match self.list(Writer::dump(RTM_GETRULE, fib_rule_hdr::default()), parse) {
            Err(error) if error.errno == Errno::OPNOTSUPP => Ok(Vec::new()),
            rules => rules.map_err(|error| error.during("list routing rules")),
        }
    }

    pub fn add_source_rule(&mut self, rule: &SourceRule) -> Result<(), Error> {
        allowing(
            self.socket
                .execute(rule.request(RTM_NEWRULE, NLM_F_CREATE | NLM_F_EXCL)),
            &[Errno::EXIST],
        )
        .map_err(|error| error.during(format_args!("add a routing rule for {}", rule.source)))
    }

    pub fn delete_source_rule(&mut self, rule: &SourceRule) -> Result<(), Error> {
        allowing(
            self.socket.execute(rule.request(RTM_DELRULE, 0)),
            &[Errno::NOENT],
        )
        .map_err(|error| error.during(format_args!("delete the routing rule for {}", rule.source)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::survives;

    #[test]
    fn damaged_replies_cause_no_panic() {
        survives(|message| parse(message).is_some());
    }
}
