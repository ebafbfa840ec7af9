//! For a selector that matches no pod, finds the pods that were probably meant.

use std::cmp::Reverse;

use marline_model::finding::{Code, Finding};
use marline_model::objects::labels::{LabelSelector, Labels};
use marline_model::objects::{Name, Pod};
use serde_json::json;

use crate::diagnosis::shell::patch_service;
use crate::evidence::Snapshot;

/// Comparing a selector with every pod is too slow for thousands of broken Services.
const MAX_COMPARED: usize = 2000;
const SHOWN_PODS: usize = 3;

pub fn nothing_matches(snapshot: &Snapshot, service: &Name, selector: &Labels) -> Finding {
    let matcher = LabelSelector::from(selector.clone());
    let mut message = format!(
        "no pod in namespace {} has the labels {matcher} that Service {service} selects",
        service.namespace()
    );
    let nearest = nearest_pods(snapshot, service.namespace(), selector);
    for (name, pod) in nearest.iter().take(SHOWN_PODS) {
        message += &format!("\n  pod {} {}", name.name(), difference(selector, pod));
    }
    let mut anywhere = snapshot.pods.iter().take(MAX_COMPARED);
    if let Some((name, _)) = anywhere.find(|(_, pod)| matcher.matches(&pod.labels)) {
        message +=
            &format!("\n  pod {name} has them, but a Service selects only in its own namespace");
    }
    let fix = match nearest.first() {
        Some((name, pod)) => {
            let labels = json!(counterparts(selector, pod));
            let patch = patch_service(service, "replace", "selector", labels);
            format!("If pod {} is meant: {patch}", name.name())
        }
        None => "Start a pod with these labels, or correct the selector.".to_owned(),
    };
    Finding::error(Code::SelectorMatchesNothing, message, fix)
}

/// The closest miss first.
fn nearest_pods<'a>(
    snapshot: &'a Snapshot,
    namespace: &'a str,
    selector: &Labels,
) -> Vec<(&'a Name, &'a Pod)> {
    let mut pods: Vec<_> = snapshot
        .pods_in(namespace)
        .take(MAX_COMPARED)
        .filter(|(_, pod)| likeness(selector, pod) > 0)
        .collect();
    pods.sort_by_cached_key(|(_, pod)| Reverse(likeness(selector, pod)));
    pods
}

/// A right value under the wrong key is a closer miss than a wrong value.
fn likeness(selector: &Labels, pod: &Pod) -> usize {
    let resembles =
        |a: &str, b: &str| a.starts_with(b) || b.starts_with(a) || a.eq_ignore_ascii_case(b);
    let score = |(key, value): (&String, &String)| match pod.labels.get(key) {
        Some(own) if own == value => 4,
        _ if pod.labels.values().any(|own| own == value) => 3,
        Some(own) if resembles(own, value) => 2,
        Some(_) => 1,
        None => 0,
    };
    selector.iter().map(score).sum()
}

/// The pod's own version of each label that the selector asks for.
fn counterparts(selector: &Labels, pod: &Pod) -> Labels {
    let counterpart = |(key, value): (&String, &String)| {
        let same_key = pod.labels.get_key_value(key);
        let exact = same_key.filter(|(_, own)| *own == value);
        let same_value = || pod.labels.iter().find(|(_, own)| *own == value);
        let (key, value) = exact.or_else(same_value).or(same_key)?;
        Some((key.clone(), value.clone()))
    };
    selector.iter().filter_map(counterpart).collect()
}

/// "lacks name=web and has app=web"
fn difference(selector: &Labels, pod: &Pod) -> String {
    let (mut lacks, mut has) = (selector.clone(), counterparts(selector, pod));
    lacks.retain(|key, value| pod.labels.get(key) != Some(value));
    has.retain(|key, value| selector.get(key) != Some(value));
    let mut text = format!("lacks {}", LabelSelector::from(lacks));
    if !has.is_empty() {
        text += &format!(" and has {}", LabelSelector::from(has));
    }
    text
}
