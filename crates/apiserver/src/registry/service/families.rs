//! Resolves `ipFamilyPolicy` and `ipFamilies`, and checks them against `clusterIPs`.

use serde_json::{Value, json};

use super::spec::Spec;
use crate::allocation::{family, parse_lenient};
use crate::registry::Settings;
use crate::schema::Zeroed;
use crate::status::FieldErrors;

const POLICY: &str = "spec.ipFamilyPolicy";
const CLUSTER_IPS: &str = "spec.clusterIPs";
const LISTS: [(&str, &str); 2] = [("clusterIPs", "cluster IPs"), ("ipFamilies", "IP families")];

pub fn resolve(
    settings: &Settings,
    spec: &mut Value,
    old: Option<&Value>,
) -> Result<(), FieldErrors> {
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

    let mut errors = FieldErrors::default();
    validate(spec, &mut errors);
    let mut errors = errors.into_empty()?;
    check_counts(spec, old, &mut errors);
    let configured: Vec<_> = settings
        .service_ranges
        .iter()
        .map(|range| family(range.addr()))
        .collect();
    let mut families = stated_families(spec, &configured, &mut errors);
    let mut errors = errors.into_empty()?;
    if !unbound {
        check_configured(spec, &families, &configured, &mut errors);
    }
    errors.into_empty()?;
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

/// `ipFamilies`, and the families of any further `clusterIPs`.
fn stated_families(spec: &Value, configured: &[&str], errors: &mut FieldErrors) -> Vec<Value> {
    let mut families = spec["ipFamilies"].items().to_vec();
    let texts = spec["clusterIPs"].items().iter();
    let addresses = texts.map_while(|text| parse_lenient(text.text()));
    for (index, address) in addresses.enumerate().skip(families.len()) {
        if configured.contains(&family(address)) {
            families.push(family(address).into());
        } else {
            errors.invalid(
                format_args!("spec.clusterIPs[{index}]"),
                &spec["clusterIPs"],
                format_args!("{} is not configured on this cluster", family(address)),
            );
        }
    }
    families
}

fn check_configured(
    spec: &Value,
    families: &[Value],
    configured: &[&str],
    errors: &mut FieldErrors,
) {
    if spec["ipFamilyPolicy"] == "RequireDualStack" && configured.len() < 2 {
        errors.invalid(
            POLICY,
            "RequireDualStack",
            "this cluster is not configured for dual-stack services",
        );
    }
    for (index, name) in families.iter().enumerate() {
        if !configured.contains(&name.text()) {
            errors.invalid(
                format_args!("spec.ipFamilies[{index}]"),
                name,
                "not configured on this cluster",
            );
        }
    }
}

fn check_counts(spec: &mut Value, old: Option<&Value>, errors: &mut FieldErrors) {
    let policy = spec["ipFamilyPolicy"].clone();
    for (field, words) in LISTS {
        let count = spec[field].items().len();
        if policy != "SingleStack" {
            if count > 0 && old.is_some_and(|old| count < old[field].items().len()) {
                errors.invalid(
                    POLICY,
                    &policy,
                    format_args!("must be 'SingleStack' to release the second of the {words}"),
                );
            }
        } else if count > 1 && old.is_some_and(|old| old[field] == spec[field]) {
            spec[field] = json!([spec[field][0]]);
        } else if count == 2 {
            errors.invalid(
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

pub fn validate(spec: &Value, errors: &mut FieldErrors) {
    if spec.is("ExternalName") {
        return;
    }
    let (texts, families) = (spec["clusterIPs"].items(), spec["ipFamilies"].items());
    match (spec["clusterIP"].as_str(), texts.first()) {
        (Some(_), None) => errors.required(CLUSTER_IPS, ""),
        (Some(single), Some(first)) if first != single => {
            errors.invalid(CLUSTER_IPS, texts, "first value must match `clusterIP`")
        }
        (None, Some(_)) => errors.invalid(
            CLUSTER_IPS,
            texts,
            "must be empty when `clusterIP` is not specified",
        ),
        _ => {}
    }
    for (index, name) in families.iter().enumerate().take(8) {
        errors.one_of(
            format_args!("spec.ipFamilies[{index}]"),
            name.text(),
            &["IPv4", "IPv6"],
        );
        if families[..index].contains(name) {
            errors.duplicate(format_args!("spec.ipFamilies[{index}]"), name);
        }
    }
    if let Some(policy) = spec["ipFamilyPolicy"].as_str() {
        errors.one_of(
            POLICY,
            policy,
            &["PreferDualStack", "RequireDualStack", "SingleStack"],
        );
    }
    validate_cluster_ips(texts, families, errors);
}

fn validate_cluster_ips(texts: &[Value], families: &[Value], errors: &mut FieldErrors) {
    let headless = texts.first().is_some_and(|first| first == "None");
    if headless && texts.len() > 1 {
        errors.invalid(
            CLUSTER_IPS,
            texts,
            "'None' must be the first and only value",
        );
    }
    let parse = |(index, text): (usize, &Value)| {
        errors.address(format_args!("{CLUSTER_IPS}[{index}]"), text.text())
    };
    let addresses: Vec<_> = texts
        .iter()
        .enumerate()
        .skip(headless.into())
        .filter_map(parse)
        .collect();
    if texts.len() > 2 {
        errors.invalid(CLUSTER_IPS, texts, "may only hold up to 2 values");
    }
    if addresses.len() != texts.len() {
        return;
    }
    if addresses.len() > 1
        && addresses
            .iter()
            .all(|address| address.is_ipv4() == addresses[0].is_ipv4())
    {
        errors.invalid(
            CLUSTER_IPS,
            texts,
            "may specify no more than one IP for each IP family",
        );
    }
    for (index, (address, name)) in addresses.iter().zip(families).enumerate() {
        if matches!(name.text(), "IPv4" | "IPv6") && name != family(*address) {
            errors.invalid(
                format_args!("{CLUSTER_IPS}[{index}]"),
                &texts[index],
                format_args!(
                    "expected an {} value as indicated by `ipFamilies[{index}]`",
                    name.text()
                ),
            );
        }
    }
}

pub fn validate_change(spec: &Value, old: &Value, errors: &mut FieldErrors) {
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
            errors.invalid(
                format_args!("spec.{field}[{position}]"),
                now,
                "may not change once set",
            );
        }
        if now.len() == 1 && before.len() > 1 && spec["ipFamilyPolicy"] != "SingleStack" {
            errors.invalid(
                POLICY,
                &spec["ipFamilyPolicy"],
                format_args!("must be 'SingleStack' to release the second of the {words}"),
            );
        }
    }
}
