//! What a rule, or an element of a verdict map, does with a packet.

use std::sync::Arc;

use crate::message::{Attributes, Writer};
use crate::uapi::netfilter::{NF_ACCEPT, NF_DROP};
use crate::uapi::nftables::*;

/// Chain names are shared between the many elements that point at one chain.
pub type ChainName = Arc<str>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    Accept,
    Drop,
    Return,
    Jump(ChainName),
    Goto(ChainName),
}

impl Verdict {
    pub fn chain(&self) -> Option<&ChainName> {
        match self {
            Self::Jump(chain) | Self::Goto(chain) => Some(chain),
            _ => None,
        }
    }

    pub(super) fn write(&self, w: &mut Writer) {
        let code = match self {
            Self::Drop => NF_DROP,
            Self::Accept => NF_ACCEPT,
            Self::Jump(_) => NFT_JUMP,
            Self::Goto(_) => NFT_GOTO,
            Self::Return => NFT_RETURN,
        };
        w.nest(NFTA_DATA_VERDICT, |w| {
            w.be32(NFTA_VERDICT_CODE, code as u32);
            if let Some(chain) = self.chain() {
                w.text(NFTA_VERDICT_CHAIN, chain);
            }
        });
    }

    pub(super) fn parse(data: Attributes) -> Option<Self> {
        let verdict = data.nested(NFTA_DATA_VERDICT);
        Some(match verdict.be32(NFTA_VERDICT_CODE)? as i32 {
            NF_DROP => Self::Drop,
            NF_ACCEPT => Self::Accept,
            NFT_JUMP => Self::Jump(verdict.text(NFTA_VERDICT_CHAIN)?.into()),
            NFT_GOTO => Self::Goto(verdict.text(NFTA_VERDICT_CHAIN)?.into()),
            NFT_RETURN => Self::Return,
            _ => return None,
        })
    }
}
