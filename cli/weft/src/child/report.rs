//! What a child tells its parent.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Report<T> {
    /// The work is moving. The parent keeps the latest value, in case the child then crashes.
    Progress(T),
    /// The reply to a request.
    Answer(T),
    /// The result of the whole job. The child exits next.
    Done(T),
    /// Why the job has failed.
    Failed(String),
}
