//! DNS names.

use marline_model::dns::DnsAnswer;
use marline_model::finding::{Code, Finding};

use super::row::{Row, check};
use super::setup::ip;

const WEB: &str = "web.default.svc.cluster.local";

fn found(address: &str) -> Option<DnsAnswer> {
    Some(DnsAnswer::Found(vec![ip(address)]))
}

#[test]
fn a_name_of_the_cluster_is_held_against_the_api() {
    check(&[
        Row {
            change: |setup| setup.add_dns_attempt(WEB, found("10.96.0.80")),
            ask: "web --from pod/client",
            findings: "",
            says: "web resolves to 10.96.0.80",
        },
        Row {
            change: |setup| setup.add_dns_attempt(WEB, None),
            ask: "web",
            findings: "info not-inspected",
            says: "web resolves to 10.96.0.80",
        },
        Row {
            change: |setup| setup.add_dns_attempt(WEB, found("192.0.2.1")),
            ask: "web",
            findings: "error dns-differs",
            says: "with 192.0.2.1",
        },
        Row {
            change: |setup| setup.add_dns_attempt(WEB, Some(DnsAnswer::Failure)),
            ask: "web",
            findings: "error dns-silent",
            says: "10.96.0.10",
        },
        Row {
            change: |_| {},
            ask: "10.96.0.10",
            findings: "",
            says: r#""kind": "dns""#,
        },
    ]);
}

#[test]
fn a_name_that_does_not_resolve_as_meant_gets_the_cause() {
    check(&[
        Row {
            change: |setup| {
                setup.add_dns_attempt("web.shop.svc.cluster.local", Some(DnsAnswer::Missing))
            },
            ask: "web.shop",
            findings: "error name-not-found",
            says: "Service default/web is web.default",
        },
        Row {
            change: |setup| {
                setup.add_dns_attempt("example.org", Some(DnsAnswer::Failure));
                setup.add_agent_finding(Finding::error(Code::DnsLoop, "it loops", ""));
            },
            ask: "example.org",
            findings: "error dns-loop, error name-not-found",
            says: "a server failure",
        },
        Row {
            change: |setup| setup.add_dns_attempt("example.org.lan", found("192.0.2.1")),
            ask: "example.org",
            findings: "error search-suffix",
            says: "the search domain lan",
        },
        Row {
            change: |setup| setup.add_dns_attempt("example.org", None),
            ask: "example.org",
            findings: "info not-inspected",
            says: "not a name of the cluster's",
        },
    ]);
}
