// Command containerd-shim-runc-v2 is the bundled runtime's shim.
package main

import "deckhand/internal/shim"

func init() { shim.RestartOnOneCPU() }

func main() { shim.Main() }
