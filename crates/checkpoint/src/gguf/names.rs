//! What the names of GGUF files say: their type, and which part of a model they are.

/// The most parts that a model may have.
const MOST_PARTS: usize = 999;

/// The name without its `.gguf`, if it has one.
pub fn stem(name: &str) -> Option<&str> {
    name.rsplit_once('.').filter(|(_, extension)| extension.eq_ignore_ascii_case("gguf")).map(|(stem, _)| stem)
}

/// The names of all the parts of the model that the file `name` belongs to, in order.
pub fn parts(name: &str) -> Vec<String> {
    let numbered = || {
        let stem = stem(name)?;
        let (before, count) = stem.rsplit_once("-of-")?;
        let (model, own) = before.rsplit_once('-')?;
        let number =
            |digits: &str| digits.parse().ok().filter(|number| digits.len() == 5 && (1..=MOST_PARTS).contains(number));
        let parts = (1..=number(own).and(number(count))?)
            .map(|part| format!("{model}-{part:05}-of-{count}{}", &name[stem.len()..]));
        Some(parts.collect())
    };
    numbered().unwrap_or_else(|| vec![name.into()])
}

/// The first part of each language model among `files`.
pub fn models(files: impl IntoIterator<Item = String>) -> Vec<String> {
    let is_model = |name: &String| stem(name).is_some() && !name.contains("mmproj");
    let mut models: Vec<String> = files.into_iter().filter(is_model).map(|name| parts(&name).swap_remove(0)).collect();
    models.sort();
    models.dedup();
    models
}

/// Those of `models` that `wanted` picks: a file's name, or a type such as `Q4_K_M` as a word of it, in either case.
pub fn matching(models: &[String], wanted: &str) -> Vec<String> {
    let words = |name: &str| format!("-{}-", name.to_lowercase().replace(['.', '/'], "-"));
    let first_part = parts(wanted).swap_remove(0);
    if models.contains(&first_part) {
        return vec![first_part];
    }
    let (wanted, joined) = (words(&first_part), format!("_{}-gguf-", wanted.to_lowercase()));
    let is_type = wanted.bytes().any(|byte| byte.is_ascii_digit());
    models
        .iter()
        .filter(|name| words(name).contains(&wanted) || (is_type && words(name).ends_with(&joined)))
        .cloned()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::{matching, models, parts};

    #[test]
    fn a_type_picks_only_its_own_file() {
        let files = [
            "README.md",
            "m-Q4_0.gguf",
            "m-Q4_0_4_4.gguf",
            "m.f16.GGUF",
            "m-BF16.gguf",
            "mmproj-f16.gguf",
            "m_q2_k.gguf",
            "Q8_0/m-Q8_0-00002-of-00002.gguf",
            "Q8_0/m-Q8_0-00001-of-00002.gguf",
        ];
        let models = models(files.map(String::from));
        for (wanted, found) in
            [("q4_0", 1), ("F16", 3), ("bf16", 4), ("Q2_K", 6), ("Q8_0", 8), (files[2], 2), (files[7], 8)]
        {
            assert_eq!(matching(&models, wanted), [files[found]], "{wanted}");
        }
        assert!(matching(&models, "Q4").is_empty());
        assert_eq!(parts(files[7]), [files[8], files[7]]);
    }
}
