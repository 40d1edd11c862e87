"""Chatbots that speak as a particular person."""

lazy from inrole.chatbot import Chatbot
lazy from inrole.trainer import Trainer

__all__ = ["Chatbot", "Trainer"]
