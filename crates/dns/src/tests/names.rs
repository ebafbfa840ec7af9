//! Names that the specification leaves out, and that CoreDNS has.

use super::*;

#[test]
fn names_beyond_the_specification_have_their_records() {
    let resolver = resolver();
    resolver.edit_zone().address = Some([10, 96, 0, 10].into());
    let behind = ["10.4.0.1", "10.1.0.2"].map(endpoint);
    add(
        &resolver,
        "api",
        http_service(&["10.96.0.6"]),
        behind.into(),
    );
    let six = ["fd00::a:1", "fd00:1::"].map(endpoint);
    add(&resolver, "six", http_service(&[]), six.into());
    for (question, answers) in [
        ("SRV web.shop.svc.k8s", "SRV 0 100 80 web.shop.svc.k8s."),
        (
            "SRV db.shop.svc.k8s",
            "SRV 0 100 8080 10-1-0-2.db.shop.svc.k8s., SRV 0 100 8080 db-0.db.shop.svc.k8s.",
        ),
        (
            "SRV db-0.db.shop.svc.k8s",
            "SRV 0 100 8080 db-0.db.shop.svc.k8s.",
        ),
        (
            "SRV six.shop.svc.k8s",
            "SRV 0 100 8080 fd00--a-1.six.shop.svc.k8s., SRV 0 100 8080 \
             fd00-1--0.six.shop.svc.k8s.",
        ),
        ("AAAA fd00-1--0.six.shop.svc.k8s", "AAAA fd00:1::"),
        ("AAAA fd00-0-0-0-0-0-a-1.six.shop.svc.k8s", "AAAA fd00::a:1"),
        ("A _http._tcp.web.shop.svc.k8s", "A 10.96.0.5"),
        (
            "PTR 1.0.4.10.in-addr.arpa",
            "PTR 10-4-0-1.api.shop.svc.k8s.",
        ),
        ("PTR 2.0.1.10.in-addr.arpa", "PTR 10-1-0-2.db.shop.svc.k8s."),
        ("A 192-0-2-1.shop.pod.k8s", "A 192.0.2.1"),
        ("A ns.dns.k8s", "A 10.96.0.10"),
    ] {
        let reply = ask(&resolver, question);
        assert_eq!(show(&reply.answers), answers, "{question}");
    }
    assert_eq!(show(&ask(&resolver, "NS k8s").additionals), "A 10.96.0.10");
}

#[test]
fn an_address_keeps_its_name_while_any_slice_has_it() {
    let (resolver, mut catalog) = (resolver(), Catalog::default());
    let name = objects::Name::new("shop", "api");
    catalog.set_service(&name, Some(http_service(&["10.96.0.6"])));
    for (slice, addresses, named) in [
        ("a", &["10.4.0.1", "10.4.0.2"][..], [true, true]),
        ("b", &["10.4.0.1"], [true, true]),
        ("a", &[], [true, false]),
        ("b", &["10.4.0.2"], [false, true]),
    ] {
        let content = Slice {
            service: name.clone(),
            family: IpFamily::V4,
            ports: [].into(),
            endpoints: addresses.iter().map(|address| endpoint(address)).collect(),
        };
        let _ = catalog.set_slice(&objects::Name::new("shop", slice), Some(content));
        resolver.edit_zone().set(&name, catalog.get(&name).cloned());
        let ptr = |last| ask(&resolver, &format!("PTR {last}.0.4.10.in-addr.arpa"));
        assert_eq!([1, 2].map(|last| !ptr(last).answers.is_empty()), named);
    }
}

#[test]
fn a_tcp_reply_has_as_many_records_as_fit() {
    let resolver = resolver();
    let endpoints = (0..5000).map(|it| endpoint(&format!("10.5.{}.{}", it / 256, it % 256)));
    add(&resolver, "huge", http_service(&[]), endpoints.collect());
    for (wanted, record_bytes) in [(RecordType::A, 16), (RecordType::SRV, 50)] {
        let bytes = reply_bytes(
            &resolver,
            &query("huge.shop.svc.k8s", wanted),
            Transport::Tcp,
        );
        assert!((65_535 - record_bytes..=65_535).contains(&bytes.len()));
        assert!(Message::from_vec(&bytes).unwrap().metadata.truncation);
    }
}
