// The address says what is open: #CONVERSATION, #CONVERSATION/MESSAGE while that is edited, or
// nothing for a new chat. So a reload, the back button and a second tab need no code of their own.

export function here() {
  const [conversation, editing] = location.hash.slice(1).split("/");
  return { conversation, editing };
}

export function go(conversation = "", editing = "") {
  location.hash = editing ? `${conversation}/${editing}` : conversation;
}
