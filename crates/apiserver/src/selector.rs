//! Label and field selectors, as they are written in a query.

use serde_json::Value;

use crate::kind::Kind;
use crate::registry::syntax;
use crate::status::StatusError;
use crate::store::{Labels, Object};

/// Each object of a list is held against each of them.
const MAX_TERMS_AND_VALUES: usize = 1000;

/// Which objects of a kind a list or a watch is about.
#[derive(Debug)]
pub struct Selection {
    pub kind: Kind,
    /// What the keys of the selected objects start with.
    pub prefix: String,
    labels: Vec<(String, Requirement)>,
    fields: Vec<(String, Requirement)>,
}

#[derive(Debug, PartialEq)]
enum Requirement {
    Present,
    Absent,
    In(Vec<String>),
    NotIn(Vec<String>),
    Above(i64),
    Below(i64),
}

impl Requirement {
    fn is_met_by(&self, value: Option<&str>) -> bool {
        let among = |values: &[String]| {
            values
                .iter()
                .any(|candidate| Some(candidate.as_str()) == value)
        };
        let number = || value.and_then(|value| value.parse::<i64>().ok());
        match self {
            Requirement::Present => value.is_some(),
            Requirement::Absent => value.is_none(),
            Requirement::In(values) => among(values),
            Requirement::NotIn(values) => !among(values),
            Requirement::Above(bound) => number().is_some_and(|number| number > *bound),
            Requirement::Below(bound) => number().is_some_and(|number| number < *bound),
        }
    }
}

impl Selection {
    pub fn parse(
        kind: Kind,
        namespace: &str,
        labels: &str,
        fields: &str,
    ) -> Result<Self, StatusError> {
        if [labels, fields]
            .iter()
            .any(|it| it.split(',').count() > MAX_TERMS_AND_VALUES)
        {
            return Err(StatusError::bad_request(format_args!(
                "a selector may have {MAX_TERMS_AND_VALUES} terms and values at most"
            )));
        }
        let labels = terms(labels, true)
            .into_iter()
            .map(|term| {
                label_requirement(term).map_err(|why| {
                    StatusError::bad_request(format!("unable to parse requirement {term:?}: {why}"))
                })
            })
            .collect::<Result<_, _>>()?;
        let fields = terms(fields, false)
            .into_iter()
            .filter(|term| !term.is_empty())
            .map(|term| field_requirement(kind, term).map_err(StatusError::bad_request))
            .collect::<Result<_, _>>()?;
        let prefix = if namespace.is_empty() {
            String::new()
        } else {
            format!("{namespace}/")
        };
        Ok(Selection {
            kind,
            prefix,
            labels,
            fields,
        })
    }

    pub fn named(mut self, name: &str) -> Self {
        self.fields.push((
            "metadata.name".to_owned(),
            Requirement::In(vec![name.to_owned()]),
        ));
        self
    }

    pub fn filters(&self) -> bool {
        !self.labels.is_empty() || !self.fields.is_empty()
    }

    pub fn matches(&self, object: &Object) -> bool {
        let mut parsed = None;
        object.key.starts_with(&self.prefix)
            && self.matches_labels(&object.labels)
            && self.fields.iter().all(|(field, requirement)| {
                requirement.is_met_by(Some(match field.as_str() {
                    "metadata.name" => object.name(),
                    "metadata.namespace" => object.namespace(),
                    field => field_value(parsed.get_or_insert_with(|| object.value()), field),
                }))
            })
    }

    fn matches_labels(&self, labels: &Labels) -> bool {
        self.labels
            .iter()
            .all(|(key, requirement)| requirement.is_met_by(labels.get(key)))
    }
}

fn field_value<'a>(object: &'a Value, field: &str) -> &'a str {
    let path = if field == "source" {
        "source.component"
    } else {
        field
    };
    match path.split('.').fold(object, |value, name| &value[name]) {
        Value::String(text) => text,
        Value::Bool(true) => "true",
        _ if matches!(field, "spec.unschedulable" | "spec.hostNetwork") => "false",
        _ => "",
    }
}

/// Splits at commas, except those in a label selector's parentheses or after a backslash.
fn terms(selector: &str, parentheses: bool) -> Vec<&str> {
    if selector.trim().is_empty() {
        return Vec::new();
    }
    let (mut inside, mut escaped) = (false, false);
    let separates = |c: char| {
        let literal = std::mem::replace(&mut escaped, false);
        match c {
            _ if literal => {}
            '\\' => escaped = true,
            '(' | ')' => inside = parentheses && c == '(',
            ',' => return !inside,
            _ => {}
        }
        false
    };
    selector.split(separates).collect()
}

fn label_requirement(term: &str) -> Result<(String, Requirement), String> {
    let checked =
        |text: &str, rule: fn(&str) -> Vec<String>| match rule(text.trim()).into_iter().next() {
            None => Ok(text.trim().to_owned()),
            Some(complaint) => Err(complaint),
        };
    let term = term.trim();
    if let Some(key) = term.strip_prefix('!') {
        return Ok((checked(key, syntax::qualified_name)?, Requirement::Absent));
    }
    let end = term
        .find(|c: char| c.is_whitespace() || "=!<>(".contains(c))
        .unwrap_or(term.len());
    let (key, rest) = term.split_at(end);
    let rest = rest.trim_start();
    let one = |value| Ok::<_, String>(vec![checked(value, syntax::label_value)?]);
    let several = |list: &str| {
        let values = list
            .trim()
            .strip_prefix('(')
            .and_then(|list| list.strip_suffix(')'))
            .ok_or("expected values in parentheses")?;
        values
            .split(',')
            .map(|value| checked(value, syntax::label_value))
            .collect::<Result<_, _>>()
    };
    let bound = |text: &str| {
        text.trim()
            .parse()
            .map_err(|_| "the value after '>' or '<' must be an integer")
    };
    let requirement = if rest.is_empty() {
        Requirement::Present
    } else if let Some(value) = rest.strip_prefix("!=") {
        Requirement::NotIn(one(value)?)
    } else if let Some(value) = rest.strip_prefix("==").or(rest.strip_prefix('=')) {
        Requirement::In(one(value)?)
    } else if let Some(list) = rest.strip_prefix("notin") {
        Requirement::NotIn(several(list)?)
    } else if let Some(list) = rest.strip_prefix("in") {
        Requirement::In(several(list)?)
    } else if let Some(number) = rest.strip_prefix('>') {
        Requirement::Above(bound(number)?)
    } else if let Some(number) = rest.strip_prefix('<') {
        Requirement::Below(bound(number)?)
    } else {
        return Err("expected: in, notin, =, ==, !=, >, <".to_owned());
    };
    Ok((checked(key, syntax::qualified_name)?, requirement))
}

fn field_requirement(kind: Kind, term: &str) -> Result<(String, Requirement), String> {
    let (field, value) = term
        .split_once('=')
        .ok_or_else(|| format!("invalid selector: can't understand '{term}'"))?;
    let values = |value: &str| {
        vec![
            value
                .replace("\\,", ",")
                .replace("\\=", "=")
                .replace("\\\\", "\\"),
        ]
    };
    let (field, requirement) = match field.strip_suffix('!') {
        Some(field) => (field, Requirement::NotIn(values(value))),
        None => (
            field,
            Requirement::In(values(value.strip_prefix('=').unwrap_or(value))),
        ),
    };
    if !matches!(field, "metadata.name" | "metadata.namespace")
        && !kind.selectable_fields().contains(&field)
    {
        return Err(format!("field label not supported: {field}"));
    }
    Ok((field.to_owned(), requirement))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn selectors_match_as_in_kubernetes() {
        let pod = json!({
            "metadata": {
                "name": "a",
                "namespace": "x",
                "labels": {"app": "web", "tier": "3", "empty": ""},
            },
            "spec": {"nodeName": "n1"},
        });
        let pod = Object::new(Kind::Pod, 1, &pod);
        for (labels, fields, expected) in [
            ("", "", true),
            ("app=web, tier == 3", "", true),
            ("app!=web", "", false),
            ("other!=web,!other,empty,empty=", "", true),
            ("app in (db, web),tier notin (1,2)", "", true),
            ("other in ()", "", false),
            ("tier>2,tier<4", "", true),
            ("app>2", "", false),
            (
                "",
                "spec.nodeName=n1,status.phase!=Failed,metadata.name==a",
                true,
            ),
            ("", "spec.nodeName=", false),
            ("", "spec.hostNetwork=false", true),
        ] {
            let selection = Selection::parse(Kind::Pod, "x", labels, fields).unwrap();
            assert_eq!(selection.matches(&pod), expected, "{labels} {fields}");
        }
    }

    #[test]
    fn malformed_selectors_are_refused() {
        for labels in [
            "a,", "=b", "a in b", "a in (b", "a b", "a=b=c", "!", "a>b", "a=é",
        ] {
            assert!(
                Selection::parse(Kind::Pod, "", labels, "").is_err(),
                "{labels}"
            );
        }
        let terms = |count| Selection::parse(Kind::Pod, "", &vec!["!a"; count].join(","), "");
        assert!(terms(1000).is_ok() && terms(1001).is_err());
        for fields in ["spec.nodeName", "spec.type=NodePort"] {
            assert!(
                Selection::parse(Kind::Pod, "", "", fields).is_err(),
                "{fields}"
            );
        }
    }
}
