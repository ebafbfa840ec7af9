//! Drops what would leave by the default route for a pod address that no node has.

use marline_model::net::Protocol;
use marline_model::routing::StrayRoute;
use marline_netlink::nftables::Field::{Destination, NextHop, OutputLink, Source};
use marline_netlink::nftables::{HookPoint, Rule, Verdict};

use crate::nftables::Table;
use crate::nftables::hooks::{AFTER_SNAT_PRIORITY, filter};
use crate::nftables::nodes::NODES;
use crate::nftables::rules::{DNS_PORT, from_local_pod, goto};

const TO_ROUTER: &str = "to-router";
const UNROUTED: &str = "unrouted";

/// The chains come after SNAT, where a Service's reply no longer has a pod's address.
pub fn set_chains(table: &mut Table, routes: &[StrayRoute]) {
    let is_ours = |route: &&StrayRoute| table.family.holds(route.pool.addr());
    let routes: Vec<_> = routes.iter().filter(is_ours).collect();
    if routes.is_empty() {
        table.remove_chain(UNROUTED);
        table.remove_chain(TO_ROUTER);
        return;
    }
    let mut rules = Vec::new();
    for route in &routes {
        for range in &route.intended {
            let intended = table.rule().within(Destination, *range);
            rules.push(intended.then(Verdict::Accept));
        }
        let mut leaving = table.rule().link_is(OutputLink, &route.link);
        // An IPv4 route may have an IPv6 gateway, which nftables cannot match.
        if let Some(gateway) = route.gateway.filter(|it| table.family.holds(*it)) {
            leaving = leaving.within(NextHop, gateway.into());
        }
        rules.push(leaving.within(Destination, route.pool).then(goto(UNROUTED)));
    }
    let unrouted = unrouted_rules(table, &routes);
    table.set_chain(UNROUTED, None, unrouted);
    let hook = filter(HookPoint::Postrouting, AFTER_SNAT_PRIORITY);
    table.set_chain(TO_ROUTER, hook, rules);
}

/// Where the site uses the pool's range too, the node still answers its clients there, and reaches
/// its peers and its name server.
fn unrouted_rules(table: &Table, routes: &[&StrayRoute]) -> Vec<Rule> {
    let mut rules = Vec::new();
    for field in [NextHop, Destination] {
        rules.push(table.rule().in_set(&[field], &NODES).then(Verdict::Accept));
    }
    for route in routes {
        let from_pod = from_local_pod(table).within(Source, route.pool);
        rules.push(from_pod.then(Verdict::Drop));
    }
    rules.push(table.rule().ct_direction_reply().then(Verdict::Accept));
    rules.push(table.rule().ct_status_dnat().then(Verdict::Drop));
    for route in routes.iter().filter(|route| route.spares_node) {
        let own = table
            .rule()
            .within(Destination, route.pool)
            .fib_saddr_is_local();
        rules.push(own.then(Verdict::Accept));
    }
    for protocol in [Protocol::Udp, Protocol::Tcp] {
        let query = table.rule().protocol(protocol.number()).port(DNS_PORT);
        rules.push(query.then(Verdict::Accept));
    }
    rules.push(table.rule().then(Verdict::Drop));
    rules
}
