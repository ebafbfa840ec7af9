//! Settles `ipFamilyPolicy` and `ipFamilies`, and checks them against `clusterIPs`.

use serde_json::{Value, json};

use super::Spec;
use crate::allocation::{family, parse_lenient};
use crate::registry::Settings;
use crate::schema::Zeroed;
use crate::status::Faults;

const POLICY: &str = "spec.ipFamilyPolicy";
const LISTS: [(&str, &str); 2] = [("clusterIPs", "cluster IPs"), ("ipFamilies", "IP families")];

pub fn settle(settings: &Settings, spec: &mut Value, old: Option<&Value>) -> Result<(), Faults> {
    let unchanged = |old: &Value| {
        ["type", "ipFamilyPolicy", "clusterIPs", "ipFamilies"]
            .iter()
            .all(|field| old[field] == spec[field])
    };
    // A Service that prefers both families does not change because the cluster did.
    if spec.is("ExternalName")
        || spec["ipFamilyPolicy"] == "PreferDualStack" && old.is_some_and(unchanged)
    {
        return Ok(());
    }
    // Such a Service has no address and no pods, so the cluster's families do not bind it.
    let unbound = spec["clusterIP"] == "None" && spec["selector"].is_null();
    let earlier = old.and_then(|old| old["ipFamilyPolicy"].as_str());
    spec.default_to(
        "ipFamilyPolicy",
        earlier.unwrap_or(if unbound {
            "RequireDualStack"
        } else {
            "SingleStack"
        }),
    );

    let mut faults = Faults::default();
    validate(spec, &mut faults);
    let mut faults = faults.into_empty()?;
    check_counts(spec, old, &mut faults);
    let configured: Vec<_> = settings
        .service_ranges
        .iter()
        .map(|range| family(range.addr()))
        .collect();
    let mut families = spec["ipFamilies"].items().to_vec();
    for (index, address) in spec["clusterIPs"]
        .items()
        .iter()
        .map_while(|text| parse_lenient(text.text()))
        .enumerate()
    {
        if index < families.len() {
            continue;
        } else if configured.contains(&family(address)) {
            families.push(family(address).into());
        } else {
            faults.invalid(
                format_args!("spec.clusterIPs[{index}]"),
                &spec["clusterIPs"],
                format_args!("{} is not configured on this cluster", family(address)),
            );
        }
    }
    let mut faults = faults.into_empty()?;
    if !unbound {
        if spec["ipFamilyPolicy"] == "RequireDualStack" && configured.len() < 2 {
            faults.invalid(
                POLICY,
                "RequireDualStack",
                "this cluster is not configured for dual-stack services",
            );
        }
        for (index, name) in families
            .iter()
            .enumerate()
            .filter(|(_, name)| !configured.contains(&name.text()))
        {
            faults.invalid(
                format_args!("spec.ipFamilies[{index}]"),
                name,
                "not configured on this cluster",
            );
        }
    }
    faults.into_empty()?;
    if families.is_empty() {
        families.push(json!(configured.first()));
    }
    if families.len() == 1
        && spec["ipFamilyPolicy"] != "SingleStack"
        && (unbound || configured.len() == 2)
    {
        families.push(
            if families[0] == "IPv4" {
                "IPv6"
            } else {
                "IPv4"
            }
            .into(),
        );
    }
    spec["ipFamilies"] = families.into();
    Ok(())
}

fn check_counts(spec: &mut Value, old: Option<&Value>, faults: &mut Faults) {
    let policy = spec["ipFamilyPolicy"].clone();
    for (field, words) in LISTS {
        let count = spec[field].items().len();
        if policy != "SingleStack" {
            if count > 0 && old.is_some_and(|old| count < old[field].items().len()) {
                faults.invalid(
                    POLICY,
                    &policy,
                    format_args!("must be 'SingleStack' to release the second of the {words}"),
                );
            }
        } else if count > 1 && old.is_some_and(|old| old[field] == spec[field]) {
            spec[field] = json!([spec[field][0]]);
        } else if count == 2 {
            faults.invalid(
                POLICY,
                &policy,
                format_args!(
                    "must be 'RequireDualStack' or 'PreferDualStack' when multiple {words} are \
                     specified"
                ),
            );
        }
    }
}

pub fn validate(spec: &Value, faults: &mut Faults) {
    const FIELD: &str = "spec.clusterIPs";
    if spec.is("ExternalName") {
        return;
    }
    let (texts, families) = (spec["clusterIPs"].items(), spec["ipFamilies"].items());
    match (spec["clusterIP"].as_str(), texts.first()) {
        (Some(_), None) => faults.required(FIELD, ""),
        (Some(single), Some(first)) if first != single => {
            faults.invalid(FIELD, texts, "first value must match `clusterIP`")
        }
        (None, Some(_)) => faults.invalid(
            FIELD,
            texts,
            "must be empty when `clusterIP` is not specified",
        ),
        _ => {}
    }
    for (index, name) in families.iter().enumerate().take(8) {
        faults.one_of(
            format_args!("spec.ipFamilies[{index}]"),
            name.text(),
            &["IPv4", "IPv6"],
        );
        if families[..index].contains(name) {
            faults.duplicate(format_args!("spec.ipFamilies[{index}]"), name);
        }
    }
    if let Some(policy) = spec["ipFamilyPolicy"].as_str() {
        faults.one_of(
            POLICY,
            policy,
            &["PreferDualStack", "RequireDualStack", "SingleStack"],
        );
    }
    let headless = texts.first().is_some_and(|first| first == "None");
    if headless && texts.len() > 1 {
        faults.invalid(FIELD, texts, "'None' must be the first and only value");
    }
    let parse = |(index, text): (usize, &Value)| {
        faults.address(format_args!("{FIELD}[{index}]"), text.text())
    };
    let addresses: Vec<_> = texts
        .iter()
        .enumerate()
        .skip(headless.into())
        .filter_map(parse)
        .collect();
    if texts.len() > 2 {
        faults.invalid(FIELD, texts, "may only hold up to 2 values");
    }
    if addresses.len() != texts.len() {
        return;
    }
    if addresses.len() > 1
        && addresses
            .iter()
            .all(|address| address.is_ipv4() == addresses[0].is_ipv4())
    {
        faults.invalid(
            FIELD,
            texts,
            "may specify no more than one IP for each IP family",
        );
    }
    for (index, (address, name)) in addresses.iter().zip(families).enumerate() {
        if matches!(name.text(), "IPv4" | "IPv6") && name != family(*address) {
            faults.invalid(
                format_args!("{FIELD}[{index}]"),
                &texts[index],
                format_args!(
                    "expected an {} value as indicated by `ipFamilies[{index}]`",
                    name.text()
                ),
            );
        }
    }
}

pub fn validate_change(spec: &Value, old: &Value, faults: &mut Faults) {
    if spec.is("ExternalName") || old.is("ExternalName") || spec.is_headless() && old.is_headless()
    {
        return;
    }
    for (field, words) in LISTS {
        // A Service that still waits for its address may get one of either family.
        if old["clusterIPs"].is_null()
            || field == "ipFamilies" && (spec.is_headless() || old.is_headless())
        {
            continue;
        }
        let (now, before) = (spec[field].items(), old[field].items());
        let compared = if now.len() == before.len() {
            now.len()
        } else {
            1
        };
        for index in
            (0..compared.min(before.len())).filter(|index| now.get(*index) != before.get(*index))
        {
            let position = if field == "ipFamilies" { 0 } else { index };
            faults.invalid(
                format_args!("spec.{field}[{position}]"),
                now,
                "may not change once set",
            );
        }
        if now.len() == 1 && before.len() > 1 && spec["ipFamilyPolicy"] != "SingleStack" {
            faults.invalid(
                POLICY,
                &spec["ipFamilyPolicy"],
                format_args!("must be 'SingleStack' to release the second of the {words}"),
            );
        }
    }
}
