-- A cell with a magic is shown as what a reader would type or save, so that it can be copied.
function CodeBlock(block)
  local script = block.text:match("^%%%%bash\n(.*)") or block.text:match("^!(.*)")
  local file, content = block.text:match("^%%%%writefile (%S+)\n(.*)")
  local kind, example = block.text:match("^%%%%example ?(%a*)\n(.*)")
  if example then
    block.text = example
    if kind ~= "" then block.classes:insert(kind) end
    return block
  elseif script then
    return pandoc.CodeBlock(script, { class = "bash cell-code" })
  elseif file then
    block.text = "# Save as " .. file .. "\n" .. content
    return block
  end
end
