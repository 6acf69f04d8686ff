"""Representational dynamics after Kietzmann et al., from the public interface of tuningfit."""
