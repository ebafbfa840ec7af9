//! A CRD's `additionalPrinterColumns`.

use serde::Deserialize;
use serde_json::Value;

use super::openapi::Schema;
use crate::schema::Zeroed;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PrinterColumn {
    pub name: String,
    r#type: ColumnType,
    /// Above 0, the column shows only with `-o wide`.
    #[serde(default)]
    pub priority: i32,
    json_path: JsonPath,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ColumnType {
    String,
    Integer,
    Boolean,
    Date,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct JsonPath(Vec<Step>);

enum Step {
    /// `.name`
    Field(String),
    /// `[0]`
    Index(usize),
    /// `[?(@.type=="Ready")]`
    Filter { field: String, value: String },
}

impl TryFrom<String> for JsonPath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut steps = Vec::new();
        let mut rest = text.as_str();
        while !rest.is_empty() {
            let (step, after) = first_step(rest)
                .ok_or_else(|| format!("the jsonPath {text} is not supported from {rest} on"))?;
            steps.push(step);
            rest = after;
        }
        Ok(JsonPath(steps))
    }
}

fn first_step(text: &str) -> Option<(Step, &str)> {
    if let Some(text) = text.strip_prefix('.') {
        let (name, rest) = text.split_at(text.find(['.', '[']).unwrap_or(text.len()));
        let is_plain = !name.is_empty() && !name.contains(['*', '\\']);
        return is_plain.then(|| (Step::Field(name.to_owned()), rest));
    }
    let (subscript, rest) = text.strip_prefix('[')?.split_once(']')?;
    if let Ok(index) = subscript.parse() {
        return Some((Step::Index(index), rest));
    }
    let (field, value) = subscript
        .strip_prefix("?(@.")?
        .strip_suffix(')')?
        .split_once("==")?;
    let filter = Step::Filter {
        field: field.trim().to_owned(),
        value: value.trim().trim_matches(['"', '\'']).to_owned(),
    };
    Some((filter, rest))
}

impl PrinterColumn {
    pub fn is_date(&self) -> bool {
        self.r#type == ColumnType::Date
    }

    /// An object that was stored without a field shows that field's default.
    pub fn value<'a>(&self, object: &'a Value, schema: &'a Schema) -> &'a Value {
        let mut found = object;
        let mut schema = Some(schema);
        for step in &self.json_path.0 {
            found = match step {
                Step::Field(name) => &found[name],
                Step::Index(index) => &found[index],
                Step::Filter { field, value } => {
                    let item = found.items().iter().find(|item| item[field] == *value);
                    item.unwrap_or(&Value::Null)
                }
            };
            schema = match step {
                Step::Field(name) => schema.and_then(|parent| parent.properties.get(name)),
                Step::Index(_) | Step::Filter { .. } => None,
            };
        }
        match schema.and_then(|schema| schema.default.as_ref()) {
            Some(default) if found.is_null() => default,
            _ => found,
        }
    }
}
