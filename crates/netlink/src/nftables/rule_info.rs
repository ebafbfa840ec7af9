//! Rules as they are read back: their conditions, and what they do.

use super::condition::{Condition, Operand, Values};
use super::expression::{self, Expression, Kind};
use super::field::{Field, offset};
use super::framing::parse_value;
use super::verdict::Verdict;
use super::xtables;
use crate::message::Attributes;
use crate::uapi::nftables::*;

#[derive(Debug, Clone)]
pub struct RuleInfo {
    pub chain: String,
    pub handle: u64,
    pub verdict: Option<Verdict>,
    pub conditions: Vec<Condition>,
    pub rejects: bool,
    /// What its counter shows, if it has one.
    pub packets: u64,
}

pub(super) fn parse_rule(rule: Attributes) -> Option<RuleInfo> {
    let info = RuleInfo {
        chain: rule.text(NFTA_RULE_CHAIN)?,
        handle: rule.be64(NFTA_RULE_HANDLE)?,
        verdict: None,
        conditions: Vec::new(),
        rejects: false,
        packets: 0,
    };
    let mut reader = Reader { info, loaded: None };
    for (_, bytes) in rule.nested(NFTA_RULE_EXPRESSIONS) {
        reader.read(expression::parse(Attributes(bytes))?);
    }
    Some(reader.info)
}

/// Reads a rule's expressions from left to right.
struct Reader {
    info: RuleInfo,
    /// The operand, and any mask, that the next test applies to.
    loaded: Option<Condition>,
}

impl Reader {
    fn read(&mut self, Expression { kind, data }: Expression) {
        match kind {
            Kind::Payload => self.load(payload_operand(data)),
            Kind::Meta => self.load(meta_operand(data)),
            Kind::Ct => self.load(ct_operand(data)),
            Kind::Other => self.load(Operand::Unknown),
            Kind::Bitwise => self.bitwise(data),
            Kind::Cmp => self.cmp(data),
            Kind::Range => self.range(data),
            Kind::Lookup => self.lookup(data),
            Kind::Limit => self.info.conditions.push(Condition::default()),
            Kind::XtMatch => {
                if let Some(condition) = xtables::parse_match(data) {
                    self.info.conditions.push(condition);
                }
            }
            Kind::XtTarget => self.info.rejects |= xtables::is_reject(data),
            Kind::Reject => self.info.rejects = true,
            Kind::Immediate => self.info.verdict = Verdict::parse(data.nested(NFTA_IMMEDIATE_DATA)),
            Kind::Counter => self.info.packets = data.be64(NFTA_COUNTER_PACKETS).unwrap_or(0),
            Kind::Log => {}
        }
    }

    /// A second load before a test makes a concatenation, which counts as unknown.
    fn load(&mut self, operand: Operand) {
        let operand = if self.loaded.is_some() {
            Operand::Unknown
        } else {
            operand
        };
        self.loaded = Some(Condition {
            operand,
            ..Condition::default()
        });
    }

    fn test(&mut self, values: Values, inverted: bool) {
        let loaded = self.loaded.take().unwrap_or_default();
        self.info.conditions.push(Condition {
            values,
            inverted,
            ..loaded
        });
    }

    /// One plain mask is understood. A shift, an XOR or a second mask makes the operand unknown.
    fn bitwise(&mut self, data: Attributes) {
        let operation = data.be32(NFTA_BITWISE_OP).unwrap_or(NFT_BITWISE_BOOL);
        let has_xor = constant(data, NFTA_BITWISE_XOR)
            .iter()
            .any(|byte| *byte != 0);
        let is_plain_mask = operation == NFT_BITWISE_BOOL && !has_xor;
        match &mut self.loaded {
            Some(loaded) if loaded.mask.is_empty() && is_plain_mask => {
                loaded.mask = constant(data, NFTA_BITWISE_MASK);
            }
            _ => self.load(Operand::Unknown),
        }
    }

    /// Ranges include their ends, so `<` becomes "not `>=`", and `>` becomes "not `<=`".
    fn cmp(&mut self, data: Attributes) {
        let value = constant(data, NFTA_CMP_DATA);
        let (least, most) = (vec![u8::MIN; value.len()], vec![u8::MAX; value.len()]);
        let operator = data.be32(NFTA_CMP_OP).unwrap_or(NFT_CMP_EQ);
        let values = match operator {
            NFT_CMP_EQ | NFT_CMP_NEQ => Values::Between(value.clone(), value),
            NFT_CMP_LTE | NFT_CMP_GT => Values::Between(least, value),
            _ => Values::Between(value, most),
        };
        self.test(
            values,
            matches!(operator, NFT_CMP_NEQ | NFT_CMP_LT | NFT_CMP_GT),
        );
    }

    fn range(&mut self, data: Attributes) {
        let first = constant(data, NFTA_RANGE_FROM_DATA);
        let last = constant(data, NFTA_RANGE_TO_DATA);
        let inverted = data.be32(NFTA_RANGE_OP) == Some(NFT_RANGE_NEQ);
        self.test(Values::Between(first, last), inverted);
    }

    fn lookup(&mut self, data: Attributes) {
        let values = match (data.text(NFTA_LOOKUP_SET), data.be32(NFTA_LOOKUP_DREG)) {
            (Some(set), None) => Values::InSet(set),
            (Some(map), Some(NFT_REG_VERDICT)) => Values::InVerdictMap(map),
            _ => Values::Unknown,
        };
        let inverted = data.be32(NFTA_LOOKUP_FLAGS) == Some(NFT_LOOKUP_F_INV);
        self.test(values, inverted);
    }
}

fn constant(data: Attributes, kind: u16) -> Vec<u8> {
    parse_value(data, kind).unwrap_or_default().to_vec()
}

fn payload_operand(data: Attributes) -> Operand {
    match (data.be32(NFTA_PAYLOAD_BASE), data.be32(NFTA_PAYLOAD_OFFSET)) {
        (Some(NFT_PAYLOAD_NETWORK_HEADER), Some(offset)) => Operand::Network(offset),
        (Some(NFT_PAYLOAD_TRANSPORT_HEADER), Some(offset::TH_DPORT)) => Operand::Known(Field::Port),
        _ => Operand::Unknown,
    }
}

fn meta_operand(data: Attributes) -> Operand {
    match data.be32(NFTA_META_KEY) {
        Some(NFT_META_IIFNAME) => Operand::Known(Field::InputLink),
        Some(NFT_META_OIFNAME) => Operand::Known(Field::OutputLink),
        Some(NFT_META_NFPROTO) => Operand::IpVersion,
        Some(NFT_META_L4PROTO) => Operand::Known(Field::Protocol),
        _ => Operand::Unknown,
    }
}

fn ct_operand(data: Attributes) -> Operand {
    match data.be32(NFTA_CT_KEY) {
        Some(NFT_CT_STATE) => Operand::Known(Field::CtState),
        Some(NFT_CT_STATUS) => Operand::Known(Field::CtStatus),
        _ => Operand::Unknown,
    }
}
