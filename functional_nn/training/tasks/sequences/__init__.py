"""Tasks on text, trees and parallel text."""
