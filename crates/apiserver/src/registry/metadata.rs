//! The rules for `metadata`, which every kind shares.

use serde_json::Value;

use super::syntax;
use crate::kind::Kind;
use crate::schema::Zeroed;
use crate::status::FieldErrors;

const MAX_ANNOTATION_BYTES: usize = 256 << 10;
/// No vowels, so that a generated name spells no word.
const NAME_LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";

pub fn timestamp(seconds_from_now: i64) -> Value {
    let second = jiff::Timestamp::now()
        .as_second()
        .saturating_add(seconds_from_now);
    jiff::Timestamp::from_second(second)
        .unwrap_or(jiff::Timestamp::MAX)
        .to_string()
        .into()
}

/// Gives a new object the fields that only the server sets.
pub fn fill_system_fields(kind: Kind, object: &mut Value) {
    object["apiVersion"] = kind.resource().api_version.into();
    object["kind"] = kind.resource().kind.into();
    let metadata = &mut object["metadata"];
    for field in [
        "deletionTimestamp",
        "deletionGracePeriodSeconds",
        "selfLink",
    ] {
        metadata.unset(field);
    }
    metadata["uid"] = new_uid().into();
    metadata["creationTimestamp"] = timestamp(0);
    if counts_generations(kind) {
        metadata["generation"] = 1.into();
    }
}

pub fn counts_generations(kind: Kind) -> bool {
    matches!(
        kind,
        Kind::EndpointSlice | Kind::NetworkPolicy | Kind::Custom(_)
    )
}

fn new_uid() -> String {
    let hex = format!("{:032x}", fastrand::u128(..));
    format!(
        "{}-{}-4{}-a{}-{}",
        &hex[..8],
        &hex[8..12],
        &hex[13..16],
        &hex[17..20],
        &hex[20..]
    )
}

pub fn generate_name(object: &mut Value, is_free: impl Fn(&Value) -> bool) {
    let prefix: String = object["metadata"]["generateName"]
        .text()
        .chars()
        .take(58)
        .collect();
    if prefix.is_empty() || !object["metadata"]["name"].is_null() {
        return;
    }
    for _ in 0..8 {
        let suffix = (0..5)
            .filter_map(|_| fastrand::choice(NAME_LETTERS))
            .map(|letter| char::from(*letter));
        object["metadata"]["name"] = prefix.chars().chain(suffix).collect::<String>().into();
        if is_free(object) {
            return;
        }
    }
}

/// Keeps what an update may leave out or cannot change.
pub fn carry_over(object: &mut Value, old: &Value) {
    for field in ["apiVersion", "kind"] {
        object[field] = old[field].clone();
    }
    let (metadata, old) = (&mut object["metadata"], &old["metadata"]);
    for field in [
        "uid",
        "resourceVersion",
        "creationTimestamp",
        "generation",
        "selfLink",
    ] {
        metadata.set(field, old[field].clone());
    }
    if !old["deletionTimestamp"].is_null() {
        metadata["deletionTimestamp"] = old["deletionTimestamp"].clone();
    }
    for field in ["deletionGracePeriodSeconds", "managedFields"] {
        if metadata[field].is_null() {
            metadata.set(field, old[field].clone());
        }
    }
}

pub fn validate_labels(field: &str, labels: &Value, errors: &mut FieldErrors) {
    for (key, value) in labels.pairs() {
        errors.check(field, key, syntax::qualified_name);
        errors.check(field, value, syntax::label_value);
    }
}

pub fn validate(kind: Kind, object: &Value, old: Option<&Value>, errors: &mut FieldErrors) {
    let metadata = &object["metadata"];
    validate_name(kind, metadata, errors);
    validate_labels("metadata.labels", &metadata["labels"], errors);
    validate_annotations(metadata, errors);
    validate_owners(metadata, errors);
    validate_finalizers(kind, metadata, errors);
    if let Some(old) = old {
        validate_change(metadata, &old["metadata"], errors);
    }
}

fn validate_name(kind: Kind, metadata: &Value, errors: &mut FieldErrors) {
    let rule = match kind {
        Kind::Namespace => syntax::dns_label,
        Kind::Service => syntax::service_name,
        Kind::IpAddress | Kind::Event => syntax::path_segment,
        _ => syntax::dns_subdomain,
    };
    if let Some(prefix) = metadata["generateName"].as_str() {
        let as_name = prefix
            .strip_suffix('-')
            .map_or(prefix.to_owned(), |stem| format!("{stem}a"));
        for complaint in rule(&as_name) {
            errors.invalid("metadata.generateName", prefix, complaint);
        }
    }
    match metadata["name"].as_str() {
        None => errors.required("metadata.name", "name or generateName is required"),
        Some(name) => errors.check("metadata.name", name, rule),
    }
}

fn validate_annotations(metadata: &Value, errors: &mut FieldErrors) {
    let mut annotation_bytes = 0;
    for (key, value) in metadata["annotations"].pairs() {
        errors.check(
            "metadata.annotations",
            &key.to_lowercase(),
            syntax::qualified_name,
        );
        annotation_bytes += key.len() + value.len();
    }
    if annotation_bytes > MAX_ANNOTATION_BYTES {
        errors.too_long("metadata.annotations", MAX_ANNOTATION_BYTES);
    }
}

fn validate_owners(metadata: &Value, errors: &mut FieldErrors) {
    for owner in metadata["ownerReferences"].items() {
        for field in ["apiVersion", "kind", "name", "uid"]
            .into_iter()
            .filter(|field| owner[field] == "")
        {
            errors.invalid(
                format_args!("metadata.ownerReferences.{field}"),
                "",
                "must not be empty",
            );
        }
    }
}

fn validate_finalizers(kind: Kind, metadata: &Value, errors: &mut FieldErrors) {
    for (index, finalizer) in metadata["finalizers"]
        .items()
        .iter()
        .map(Zeroed::text)
        .enumerate()
    {
        errors.check("metadata.finalizers", finalizer, syntax::qualified_name);
        let standard = finalizer.contains('/')
            || matches!(finalizer, "kubernetes" | "orphan" | "foregroundDeletion");
        if !standard && !kind.is_custom() {
            errors.invalid(
                format_args!("metadata.finalizers[{index}]"),
                finalizer,
                "name is neither a standard finalizer name nor is it fully qualified",
            );
        }
    }
}

fn validate_change(metadata: &Value, old: &Value, errors: &mut FieldErrors) {
    for field in ["deletionTimestamp", "deletionGracePeriodSeconds"] {
        errors.immutable(&format!("metadata.{field}"), &metadata[field], &old[field]);
    }
    let is_new = |finalizer| !old["finalizers"].items().contains(finalizer);
    if !old["deletionTimestamp"].is_null() && metadata["finalizers"].items().iter().any(is_new) {
        errors.forbidden(
            "metadata.finalizers",
            "no new finalizers can be added if the object is being deleted",
        );
    }
}
