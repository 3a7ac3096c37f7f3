//! What a program may rely on in some output, apart from the values.

use std::collections::BTreeSet;

use serde_json::Value;

/// Facts such as "`nodes[].session` is a string". A later release may add to them.
#[derive(Default)]
pub struct Shape(BTreeSet<String>);

impl Shape {
    pub fn note(&mut self, fact: String) {
        self.0.insert(fact);
    }

    pub fn note_json(&mut self, path: &str, value: &Value) {
        self.note(format!("`{path}` is there"));
        let kind = match value {
            Value::Null => return,
            Value::Bool(_) => "a boolean",
            Value::Number(number) if number.is_f64() => "a fraction",
            Value::Number(_) => "an integer",
            Value::String(_) => "a string",
            Value::Array(items) => {
                items.iter().for_each(|item| self.note_json(&format!("{path}[]"), item));
                "an array"
            }
            Value::Object(members) => {
                members.iter().for_each(|(name, it)| self.note_json(&format!("{path}.{name}"), it));
                "an object"
            }
        };
        self.note(format!("`{path}` is {kind}"));
    }

    #[track_caller]
    pub fn assert_keeps(&self, released: &Self) {
        assert!(!released.0.is_empty(), "there is nothing to compare");
        let lost = Vec::from_iter(released.0.difference(&self.0));
        assert!(lost.is_empty(), "no longer true: {lost:#?}");
    }
}
