//! Lists, a page at a time.

use marline_model::objects::Name;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::error::ApiError;
use crate::escape::escape;
use crate::kinds::{Kind, Object};
use crate::request::Client;

/// Bounds the memory that a list takes while it is decoded.
const PAGE_ITEMS: usize = 1000;

#[derive(Deserialize)]
struct Page<'a> {
    metadata: PageMetadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PageMetadata {
    resource_version: String,
    r#continue: String,
}

/// A list's progress through its pages. The caller makes the requests.
pub(crate) struct Pager<'a> {
    collection: &'a str,
    query: &'a str,
    /// The last page's, once one has been read.
    last: Option<PageMetadata>,
}

impl<'a> Pager<'a> {
    pub fn new(collection: &'a str, query: &'a str) -> Self {
        Pager {
            collection,
            query,
            last: None,
        }
    }

    /// Where the next page is, if there is one.
    pub fn next_path(&self) -> Option<String> {
        let token = match &self.last {
            None => String::new(),
            Some(last) if last.r#continue.is_empty() => return None,
            Some(last) => escape(&last.r#continue),
        };
        let Pager {
            collection, query, ..
        } = self;
        Some(format!(
            "{collection}?limit={PAGE_ITEMS}&continue={token}&{query}"
        ))
    }

    /// Returns the page's items undecoded, so that one bad item does not lose the others.
    pub fn read<'b>(&mut self, body: &'b [u8]) -> Result<Vec<&'b RawValue>, ApiError> {
        let page: Page = serde_json::from_slice(body)?;
        self.last = Some(page.metadata);
        Ok(page.items.unwrap_or_default())
    }

    /// The version from which to watch.
    pub fn into_resource_version(self) -> String {
        self.last.unwrap_or_default().resource_version
    }
}

impl Client {
    /// Calls `each` page by page, and returns the version from which to watch.
    pub async fn list_each<K: Kind>(
        &self,
        query: &str,
        mut each: impl FnMut(Object<K::Slim>),
    ) -> Result<String, ApiError> {
        let collection = K::collection("");
        let mut pager = Pager::new(&collection, query);
        while let Some(path) = pager.next_path() {
            let body = self.fetch(&path).await?;
            for item in pager.read(&body)? {
                each(Object::decode::<K>(item)?);
            }
        }
        Ok(pager.into_resource_version())
    }

    /// Leaves out the objects that cannot be read.
    pub async fn list<K: Kind>(&self, query: &str) -> Result<Vec<(Name, K::Slim)>, ApiError> {
        let mut all = Vec::new();
        let keep = |object: Object<K::Slim>| {
            if let Some(slim) = object.slim {
                all.push((object.name, slim));
            }
        };
        self.list_each::<K>(query, keep).await?;
        Ok(all)
    }
}
