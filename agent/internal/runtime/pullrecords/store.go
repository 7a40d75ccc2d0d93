// Package pullrecords records with which credentials each image was pulled. It is the
// counterpart of the kubelet's ImagePulledRecord and ImagePullIntent files.
//
// An image counts as preloaded if it has no record, or one that says so. So that a crash
// cannot make a pulled image look preloaded, an intent is on disk from before a pull until
// its record is. A damaged record gives nobody access. No file holds a password or a token.
package pullrecords

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"

	"k8s.io/klog/v2"

	"deckhand/internal/record"
)

// An Intent is a pull whose outcome is not recorded yet. Its JSON is a stored format.
type Intent struct {
	Image   string `json:"image"`
	Handler string `json:"handler,omitempty"`
	// PreloadedIDs are the images that were preloaded when the pull began. The pull may
	// turn out to be for any of them, under another name.
	PreloadedIDs []string `json:"preloadedIDs,omitempty"`
	// Preloaded is only read. Files without PreloadedIDs have here the one id that the name had.
	Preloaded string `json:"preloaded,omitempty"`
}

// WasPreloaded reports whether an image was a preloaded one when the pull began.
func (i Intent) WasPreloaded(id string) bool {
	return id != "" && id == i.Preloaded || slices.Contains(i.PreloadedIDs, id)
}

// Contents are all the records and intents of a store.
type Contents struct {
	Records []Record
	Intents []Intent
}

// A Store holds the pull records of one node, in memory and on disk. It is safe for
// concurrent use.
type Store struct {
	dir, bootID string
	writeMu     sync.Mutex // held while a record is changed and saved; taken before mu
	// edits counts the calls of edit, and lastEdit has that count at each record's last
	// one, even if it changed nothing. writeMu guards both.
	lastEdit map[string]int
	edits    int

	mu      sync.Mutex
	records map[string]Record // by file name; what the values point to is never modified
	intents map[string]Intent // likewise
}

// NewStore returns the store under the agent's root folder. It reads nothing.
func NewStore(rootDir, bootID string) *Store {
	return &Store{dir: record.Path(rootDir, "pulls"), bootID: bootID, lastEdit: map[string]int{},
		records: map[string]Record{}, intents: map[string]Intent{}}
}

func fileName(id string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(id))) }

func file[T Record | Intent](s *Store, folder, name string) record.File[T] {
	return record.File[T]{Path: filepath.Join(s.dir, folder, name+".json"), Version: 1, BootID: s.bootID}
}

// Load reads the store from disk. It must come before all other calls.
func (s *Store) Load(ctx context.Context) error {
	return errors.Join(load(ctx, s, "images", s.records), load(ctx, s, "intents", s.intents))
}

func load[T Record | Intent](ctx context.Context, s *Store, folder string, into map[string]T) error {
	entries, err := os.ReadDir(filepath.Join(s.dir, folder))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		name, is := strings.CutSuffix(strings.TrimSuffix(entry.Name(), ".damaged"), ".json")
		if !is {
			continue
		}
		value, _, err := file[T](s, folder, name).Load()
		if errors.Is(err, record.ErrDamaged) {
			klog.FromContext(ctx).Error(err, "An image's pull credentials will be verified anew")
		} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		into[name] = value
	}
	return err
}

// Contents returns all records and intents that are not damaged.
func (s *Store) Contents() Contents {
	s.mu.Lock()
	defer s.mu.Unlock()
	return Contents{
		Records: slices.DeleteFunc(slices.Collect(maps.Values(s.records)), func(r Record) bool { return r.Image == "" }),
		Intents: slices.DeleteFunc(slices.Collect(maps.Values(s.intents)), func(i Intent) bool { return i.Image == "" }),
	}
}

// AddIntent records a pull that is about to begin, and returns the intent's id.
func (s *Store) AddIntent(intent Intent) (intentID string, err error) {
	intentID = rand.Text()
	if err := file[Intent](s, "intents", intentID).Save(intent); err != nil {
		return "", err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.intents[intentID] = intent
	return intentID, nil
}

// RemoveIntent drops an intent whose outcome is recorded.
func (s *Store) RemoveIntent(intentID string) error {
	s.mu.Lock()
	delete(s.intents, intentID)
	s.mu.Unlock()
	return file[Intent](s, "intents", intentID).Remove()
}

// Lookup reports whether an image is recorded as pulled, and returns all intents by id. Both
// are read at one moment, so a pull that brought the image shows in one or the other.
func (s *Store) Lookup(id string) (pulled bool, intents map[string]Intent) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r, recorded := s.records[fileName(id)]
	return recorded && !r.Preloaded, maps.Clone(s.intents)
}

// Allows reports whether a credential is one with which an image was pulled from a repository.
func (s *Store) Allows(id, repository string, credential Credential) bool {
	s.mu.Lock()
	r := s.records[fileName(id)]
	s.mu.Unlock()
	return r.allows(repository, credential)
}

// Allow records that a credential gives access to an image in a repository.
func (s *Store) Allow(id, repository string, credential Credential) error {
	return s.edit(id, func(r *Record) { r.allow(repository, credential) })
}

// RecordPull is [Store.Allow] for the credential of a pull. An image that was preloaded
// before the pull stays so, unless another pull is recorded to have brought it.
func (s *Store) RecordPull(id, repository string, credential Credential, wasPreloaded bool) error {
	return s.edit(id, func(r *Record) {
		pulled, _ := s.Lookup(id)
		r.Preloaded = wasPreloaded && !pulled
		r.allow(repository, credential)
	})
}

// Merge adds a kubelet's record. A record with no repositories just marks its image as pulled.
func (s *Store) Merge(other Record) error {
	return s.edit(other.Image, func(r *Record) {
		r.Preloaded = false
		for repository, access := range other.Repositories {
			r.Repositories[repository] = r.Repositories[repository].With(access)
		}
	})
}

func (s *Store) edit(id string, change func(*Record)) error {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	name := fileName(id)
	s.edits++
	s.lastEdit[name] = s.edits
	s.mu.Lock()
	old := s.records[name]
	s.mu.Unlock()
	next := Record{Image: id, Salt: old.Salt, Preloaded: old.Preloaded, Repositories: map[string]Access{}}
	maps.Copy(next.Repositories, old.Repositories)
	if next.Salt == "" {
		next.Salt = rand.Text()
	}
	change(&next)
	if len(next.Repositories) == 0 {
		next.Repositories = nil
	}
	if reflect.DeepEqual(old, next) {
		return nil
	}
	if err := file[Record](s, "images", name).Save(next); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.records[name] = next
	return nil
}

// Prune drops the records of images that list does not return. It keeps those edited
// while list runs, whose image may be newer than the list.
func (s *Store) Prune(list func() (ids []string, err error)) error {
	s.writeMu.Lock()
	began := s.edits
	s.writeMu.Unlock()
	ids, err := list()
	if err != nil {
		return err
	}
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	s.mu.Lock()
	gone := maps.Clone(s.records)
	maps.DeleteFunc(gone, func(name string, _ Record) bool { return s.lastEdit[name] > began })
	for _, id := range ids {
		delete(gone, fileName(id))
	}
	for name := range gone {
		delete(s.records, name)
	}
	s.mu.Unlock()
	for name := range gone {
		delete(s.lastEdit, name)
		err = errors.Join(err, file[Record](s, "images", name).Remove())
	}
	return err
}
