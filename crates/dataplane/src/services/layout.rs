//! The sets and chains of the Service table. No Service has a chain or a set of its own.

use std::time::Duration;

use ipnet::IpNet;
use marline_model::net::Protocol;
use marline_model::services::PodSources;
use marline_model::services::Settings;
use marline_netlink::Family;
use marline_netlink::nftables::Field::{
    self, Destination, OriginalDestination, OriginalPort, OriginalSource, Port, Random, Source,
};
use marline_netlink::nftables::{HookPoint, Rule, Set, SetKind, Verdict};

use crate::hooks::{
    FILTER, FRONTEND, TRANSLATE_DESTINATION, TRANSLATE_SOURCE, filter, goto, jump, nat, skip_hidden,
};
use crate::table::Table;

const SLOT: &[Field] = &[Destination, Field::Protocol, Port, Random(1)];
const CLIENT: &[Field] = &[Source, Destination, Field::Protocol, Port];
const ORIGINAL_FRONTEND: &[Field] = &[OriginalDestination, Field::Protocol, OriginalPort];
const ORIGINAL_CLIENT: &[Field] = &[
    OriginalSource,
    OriginalDestination,
    Field::Protocol,
    OriginalPort,
];
const SOURCE_RANGE: &[Field] = &[Destination, Port, Source];

/// A frontend's verdict names the chain for its number of endpoints, which draws one of them.
pub struct Lane {
    pub verdicts: Set,
    pub endpoints: Set,
    prefix: &'static str,
}

pub static MAIN: Lane = Lane {
    verdicts: Set::new("services", FRONTEND, SetKind::VerdictMap),
    endpoints: Set::new("endpoints", SLOT, SetKind::DnatMap),
    prefix: "pick",
};
/// For clients outside the cluster, under `externalTrafficPolicy: Local`.
pub static OUTSIDE: Lane = Lane {
    verdicts: Set::new("outside-services", FRONTEND, SetKind::VerdictMap),
    endpoints: Set::new("outside-endpoints", SLOT, SetKind::DnatMap),
    prefix: "outside-pick",
};

pub static CLUSTER_IPS: Set = Set::new("cluster-ips", &[Destination], SetKind::Plain);
pub static HAIRPIN: Set = Set::new("hairpin", &[Source, Destination], SetKind::Plain);
pub static MASQUERADED: Set = Set::new("masqueraded", FRONTEND, SetKind::Plain);
pub static LOCAL_POLICY: Set = Set::new("local-policy", FRONTEND, SetKind::Plain);
pub static RESTRICTED: Set = Set::new("restricted", FRONTEND, SetKind::Plain);
pub static STICKY: Set = Set::new("sticky", FRONTEND, SetKind::VerdictMap);
/// When it is full, further clients are balanced without affinity.
pub static AFFINITY: Set = Set::new(
    "affinity",
    CLIENT,
    SetKind::DynamicDnatMap { capacity: 1 << 18 },
);

/// The endpoints to which a connection has lately been opened.
pub static CONTACTED: Set = Set::new(
    "contacted",
    &[Destination],
    SetKind::Dynamic { capacity: 1 << 20 },
);
/// Linux gives up an unanswered connection after 127 seconds.
const CONTACT_TIME: Duration = Duration::from_secs(140);

/// One for each protocol, since `nft` 1.0.6 cannot load a range over a protocol field.
pub fn allowed_sources(protocol: Protocol) -> Set {
    let name = match protocol {
        Protocol::Tcp => "allowed-tcp",
        Protocol::Udp => "allowed-udp",
        Protocol::Sctp => "allowed-sctp",
    };
    Set::new(name, SOURCE_RANGE, SetKind::Interval)
}

pub const REFUSE: &str = "refuse";
/// Binding a new chain to a full endpoint map walks the map, so the common ones are made first.
pub const STANDING_CHAINS: u32 = 16;

impl Lane {
    pub fn chain(&self, endpoints: u32) -> String {
        format!("{}-{endpoints}", self.prefix)
    }

    /// A packet can read a verdict just before a commit takes its slot away, hence the second rule.
    pub fn rules(&self, table: &Table, endpoints: u32) -> Vec<Rule> {
        let otherwise = if endpoints == 1 {
            Verdict::Drop
        } else {
            goto(&self.chain(1))
        };
        vec![
            table.rule().dnat_from(
                &[Destination, Field::Protocol, Port, Random(endpoints)],
                &self.endpoints,
            ),
            table.rule().then(otherwise),
        ]
    }
}

fn each_protocol(table: &Table, rest: impl Fn(Rule, Protocol) -> Rule) -> Vec<Rule> {
    Protocol::ALL
        .map(|protocol| rest(table.rule().protocol(protocol.number()), protocol))
        .into()
}

pub fn remember_rules(table: &Table, seconds: u32) -> Vec<Rule> {
    each_protocol(table, |rule, _| {
        rule.update_set(
            ORIGINAL_CLIENT,
            &[Field::ReplySource, Field::ReplyPort],
            &AFFINITY,
            Duration::from_secs(seconds.into()),
        )
    })
}

pub fn add_fixed_parts(table: &mut Table) {
    let lanes = [
        &MAIN.verdicts,
        &MAIN.endpoints,
        &OUTSIDE.verdicts,
        &OUTSIDE.endpoints,
    ];
    let ranges = Protocol::ALL.map(allowed_sources);
    for set in [
        &CLUSTER_IPS,
        &HAIRPIN,
        &MASQUERADED,
        &LOCAL_POLICY,
        &RESTRICTED,
        &STICKY,
        &AFFINITY,
        &CONTACTED,
    ]
    .into_iter()
    .chain(lanes)
    .chain(&ranges)
    {
        table.add_set(set);
    }
    for (lane, count) in (1..=STANDING_CHAINS)
        .map(|count| (&MAIN, count))
        .chain([(&OUTSIDE, 1)])
    {
        table.set_chain(&lane.chain(count), None, lane.rules(table, count));
    }
    // A reset is not rate-limited, as ICMP is.
    table.set_chain(
        REFUSE,
        None,
        vec![
            table.rule().reject_with_tcp_reset(),
            table.rule().reject_with_port_unreachable(),
        ],
    );
    let allowed = each_protocol(table, |rule, protocol| {
        rule.in_set(SOURCE_RANGE, &allowed_sources(protocol))
            .then(Verdict::Return)
    });
    table.set_chain(
        "check-source",
        None,
        [allowed, vec![table.rule().then(Verdict::Drop)]].concat(),
    );
    table.set_chain(
        "postrouting",
        nat(HookPoint::Postrouting, TRANSLATE_SOURCE),
        vec![table.rule().ct_status_dnat().then(goto("translated"))],
    );
    // A connection to an endpoint on the host itself never passes postrouting.
    table.set_chain(
        "input",
        nat(HookPoint::Input, TRANSLATE_SOURCE),
        vec![table.rule().ct_status_dnat().then(goto("record"))],
    );
}

/// What some frontend needs. The rules for the rest are left out, since each costs every new
/// connection a lookup.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct InUse {
    affinity: bool,
    local_policy: bool,
    masquerade: bool,
    source_ranges: bool,
}

impl InUse {
    pub fn of(table: &Table) -> InUse {
        InUse {
            affinity: !table.is_empty(&STICKY),
            local_policy: !table.is_empty(&LOCAL_POLICY),
            masquerade: !table.is_empty(&MASQUERADED),
            source_ranges: !table.is_empty(&RESTRICTED),
        }
    }

    pub fn with(self, other: InUse) -> InUse {
        InUse {
            affinity: self.affinity || other.affinity,
            local_policy: self.local_policy || other.local_policy,
            masquerade: self.masquerade || other.masquerade,
            source_ranges: self.source_ranges || other.source_ranges,
        }
    }
}

fn only_if(wanted: bool, rules: Vec<Rule>) -> Vec<Rule> {
    if wanted { rules } else { Vec::new() }
}

pub fn own_ranges<'a>(table: &Table, ranges: &'a [IpNet]) -> impl Iterator<Item = IpNet> + use<'a> {
    let family = table.family;
    (ranges.iter().copied()).filter(move |range| Family::of(range.addr()) == family)
}

fn return_for_pods(table: &Table, sources: &PodSources) -> Vec<Rule> {
    let matches = match sources {
        PodSources::Unknown => Vec::new(),
        PodSources::Ranges(ranges) => own_ranges(table, ranges)
            .map(|range| table.rule().within(Source, range))
            .collect(),
        PodSources::Link(name) => vec![table.rule().link_is(Field::InputLink, name)],
        PodSources::LinkPrefix(prefix) => {
            vec![table.rule().link_starts_with(Field::InputLink, prefix)]
        }
    };
    matches
        .into_iter()
        .map(|rule| rule.then(Verdict::Return))
        .collect()
}

pub fn configure(table: &mut Table, settings: &Settings, in_use: InUse) {
    let pods = return_for_pods(table, &settings.pod_sources);
    translate_destinations(table, settings, in_use, &pods);
    translate_sources(table, settings, in_use, pods);
    contain(table, settings);
}

fn translate_destinations(table: &mut Table, settings: &Settings, in_use: InUse, pods: &[Rule]) {
    let local = table.rule().in_set(FRONTEND, &LOCAL_POLICY);
    let restricted = table.rule().in_set(FRONTEND, &RESTRICTED);
    let check_source = only_if(
        in_use.source_ranges,
        vec![restricted.then(jump("check-source"))],
    );
    let onward = vec![table.rule().then(goto("dispatch"))];
    let arriving = [
        skip_hidden(table, &settings.hidden),
        check_source.clone(),
        only_if(in_use.local_policy, vec![local.then(jump("outside"))]),
        onward.clone(),
    ];
    table.set_chain(
        "output",
        nat(HookPoint::Output, TRANSLATE_DESTINATION),
        [check_source, onward].concat(),
    );
    table.set_chain(
        "prerouting",
        nat(HookPoint::Prerouting, TRANSLATE_DESTINATION),
        arriving.concat(),
    );
    let recall = only_if(
        in_use.affinity,
        vec![table.rule().dnat_from(CLIENT, &AFFINITY)],
    );
    let outside = vec![table.rule().vmap(FRONTEND, &OUTSIDE.verdicts)];
    table.set_chain("outside", None, [pods, &recall, &outside].concat());
    let dispatch = vec![
        table.rule().vmap(FRONTEND, &MAIN.verdicts),
        table
            .rule()
            .in_set(&[Destination], &CLUSTER_IPS)
            .then(goto(REFUSE)),
    ];
    table.set_chain("dispatch", None, [recall, dispatch].concat());
}

/// What the client asked for is read back from the connection, so no packet mark is needed.
fn translate_sources(table: &mut Table, settings: &Settings, in_use: InUse, pods: Vec<Rule>) {
    let contact = table
        .rule()
        .update_set(&[Destination], &[], &CONTACTED, CONTACT_TIME);
    let affinity = each_protocol(table, |rule, _| rule.vmap(ORIGINAL_FRONTEND, &STICKY));
    table.set_chain(
        "record",
        None,
        [vec![contact], only_if(in_use.affinity, affinity)].concat(),
    );
    let local = each_protocol(table, |rule, _| {
        rule.in_set(ORIGINAL_FRONTEND, &LOCAL_POLICY)
            .then(goto("masquerade-node"))
    });
    let masqueraded = each_protocol(table, |rule, _| {
        rule.in_set(ORIGINAL_FRONTEND, &MASQUERADED).masquerade()
    });
    let translated = [
        vec![
            table.rule().then(jump("record")),
            table
                .rule()
                .in_set(&[Source, Destination], &HAIRPIN)
                .masquerade(),
        ],
        only_if(in_use.masquerade, masqueraded),
        only_if(in_use.local_policy, local),
        vec![
            table
                .rule()
                .in_set(&[OriginalDestination], &CLUSTER_IPS)
                .then(goto("masquerade-others")),
        ],
    ];
    table.set_chain("translated", None, translated.concat());
    table.set_chain(
        "masquerade-node",
        None,
        vec![table.rule().fib_saddr_is_local().masquerade()],
    );
    let others = match (settings.masquerade_all, pods.is_empty()) {
        (true, _) => vec![table.rule().masquerade()],
        (false, true) => Vec::new(),
        (false, false) => [pods, vec![table.rule().masquerade()]].concat(),
    };
    table.set_chain("masquerade-others", None, others);
}

/// NAT chains do not see packets that connection tracking finds invalid; this one does.
fn contain(table: &mut Table, settings: &Settings) {
    let contain = own_ranges(table, &settings.ranges)
        .map(|range| {
            table
                .rule()
                .within(Destination, range)
                .then(goto("untranslated"))
        })
        .collect();
    table.set_chain("contain", filter(HookPoint::Postrouting, FILTER), contain);
    table.set_chain(
        "untranslated",
        None,
        vec![
            table
                .rule()
                .link_is(Field::OutputLink, "lo")
                .then(Verdict::Accept),
            table.rule().then(Verdict::Drop),
        ],
    );
}
