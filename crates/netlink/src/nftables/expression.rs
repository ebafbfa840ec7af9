//! Expressions, the steps of a rule. The kernel knows each type by its name.

use crate::message::{Attributes, Writer};
use crate::uapi::nftables::*;

/// The types of expression that are told apart when a rule is read back.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Payload,
    Meta,
    Ct,
    Bitwise,
    Cmp,
    Range,
    Lookup,
    Immediate,
    Reject,
    Counter,
    Log,
    /// `limit`, `quota` or `connlimit`, whose outcome depends on earlier packets.
    Limit,
    /// An iptables match, as iptables-nft wraps it.
    XtMatch,
    /// An iptables target, as iptables-nft wraps it.
    XtTarget,
    Other,
}

#[derive(Clone, Copy)]
pub(super) struct Expression<'a> {
    pub kind: Kind,
    pub data: Attributes<'a>,
}

pub(super) fn parse(expression: Attributes<'_>) -> Option<Expression<'_>> {
    let kind = match expression.text(NFTA_EXPR_NAME)?.as_str() {
        "payload" => Kind::Payload,
        "meta" => Kind::Meta,
        "ct" => Kind::Ct,
        "bitwise" => Kind::Bitwise,
        "cmp" => Kind::Cmp,
        "range" => Kind::Range,
        "lookup" => Kind::Lookup,
        "immediate" => Kind::Immediate,
        "reject" => Kind::Reject,
        "counter" => Kind::Counter,
        "log" => Kind::Log,
        "limit" | "quota" | "connlimit" => Kind::Limit,
        "match" => Kind::XtMatch,
        "target" => Kind::XtTarget,
        _ => Kind::Other,
    };
    Some(Expression {
        kind,
        data: expression.nested(NFTA_EXPR_DATA),
    })
}

pub(super) fn write(w: &mut Writer, name: &str, data: impl FnOnce(&mut Writer)) {
    w.nest(NFTA_LIST_ELEM, |w| {
        w.text(NFTA_EXPR_NAME, name).nest(NFTA_EXPR_DATA, data);
    });
}
