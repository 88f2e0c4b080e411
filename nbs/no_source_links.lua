-- nbdev links each definition to its line in a public repository. Without one, such a link leads nowhere.
function Link(link)
  if link.target:match("^/blob/") then
    return {}
  end
end
