-- nbdev links each name to the page that defines it, and each definition to its line in a public repository.
-- There is no such repository. And in the manual a public name leads to the reference, and any other nowhere.
local is_manual = not quarto.doc.input_file:match("[/\\]api[/\\]")
local public = {}
for name in io.open(quarto.project.directory .. "/../ulmfit_dist/all.py"):read("a"):gmatch("'([%w_]+)'") do
  public[name] = true
end

local function to_reference(code)
  local name = code.text:match("^[%w_]+")
  if public[name] then
    return pandoc.Link({ code }, quarto.project.offset .. "/reference.html#" .. name:lower()), false
  end
end

return { {
  traverse = "topdown",
  Header = function(header) return header:walk({ Link = function(link) return link.content end }), false end,
  Code = function(code) if is_manual then return to_reference(code) end end,
  Link = function(link)
    if link.target:match("^/blob/") then
      return {}
    elseif is_manual and link.target:match("^[./]*api/") then
      return link.content:walk({ Code = function(code) return (to_reference(code)) end }), false
    end
    return link, false
  end,
} }
