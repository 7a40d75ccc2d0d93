// Command deckhand-containerd is the bundled container runtime: containerd, set
// up to share nothing with an installed Docker or containerd.
package main

import (
	"os"

	"github.com/spf13/cobra"

	"deckhand/internal/bundled"
	"deckhand/internal/version"
)

func main() {
	var runtime bundled.Runtime
	root := &cobra.Command{
		Use:          "deckhand-containerd",
		Short:        "Run the container runtime that comes with Deckhand",
		Version:      version.Deckhand,
		Args:         cobra.NoArgs,
		SilenceUsage: true,
		RunE:         func(command *cobra.Command, _ []string) error { return runtime.Serve(command.Context()) },
	}
	runtime.AddFlags(root.PersistentFlags())
	root.AddCommand(&cobra.Command{
		Use:   "clean",
		Short: "Have the running runtime kill and remove all its pods, then remove its bridge",
		Args:  cobra.NoArgs,
		RunE:  func(command *cobra.Command, _ []string) error { return runtime.Clean(command.Context()) },
	})
	if root.Execute() != nil {
		os.Exit(1)
	}
}
